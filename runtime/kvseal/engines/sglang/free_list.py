"""Follows one of SGLang's allocators by how the ends of its free list change.

The list is on the device, where each read is a wait, so a copy of it is kept on the host. Ids are
read only when they are given back, and not even then if the host knows them. The copy is never
trusted: a request is granted what the copy says, and the device's check fails it on any other id.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from kvseal.engines.contract import NULL_BLOCK, BlockLedger, Supervisor
from kvseal.engines.patches import PatchTable
from kvseal.engines.sglang.patches import SCHEDULER

# By allocator: its list, what takes from its front, what gives back, and whether to the front.
_TAKES = ("alloc", "alloc_extend", "alloc_decode")
ALLOCATORS = {
    "TokenToKVPoolAllocator": ("free_pages", _TAKES, "free", False),
    "PagedTokenToKVPoolAllocator": ("free_pages", _TAKES, "_release_page_ids", True),
    "MambaSlotAllocator": ("free_slots", ("_do_alloc",), "free", False),
}
Known = Callable[[torch.Tensor], list[int] | None]


class _Move(NamedTuple):
    taken: int
    """How many ids left the list's front."""
    given: torch.Tensor | list[int] | None = None
    whole: torch.Tensor | None = None
    """The list as it was before, if something else had changed it."""


class FreeList:
    """`forget` is given the ids that were freed, and returns those that the tree had."""

    def __init__(
        self,
        allocator: Any,
        supervisor: Supervisor,
        space: str,
        forget: Callable[[str, list[int]], list[int]],
    ) -> None:
        self.last_take: list[int] = []
        self.listeners: list[Callable[[list[int]], None]] = []
        """Each is given the ids that come back, before any of them is taken again."""
        self._allocator, self._supervisor, self._forget = allocator, supervisor, forget
        self._ledger: BlockLedger = supervisor.ledger.spaces[space]
        self._list, takes, self._gives_back, self._to_front = ALLOCATORS[type(allocator).__name__]
        self._last_seen = getattr(allocator, self._list)
        self._copy: deque[int] = deque(self._last_seen.tolist())
        self._moves: list[_Move] = []  # that the copy has yet to follow
        self._unreported: list[tuple[list[int], bool]] = []  # ids, and whether they were taken
        self._takes: deque[list[int]] = deque(maxlen=3)  # one more than any step makes
        self._grouped: list[int] = []  # known pages, which SGLang will free together
        for name in takes:
            SCHEDULER.wrap(allocator, name, self._note_take)
        SCHEDULER.wrap(allocator, self._gives_back, self._note)

    def name_frees(self, table: PatchTable, allocator: Any, method: str, known: Known) -> None:
        """Save the read of what a method frees, whenever `known` has the ids for its slots."""

        def free_and_name(free: Callable[..., None], free_index: Any, **kwargs: Any) -> None:
            ids, moves = known(free_index) or [], len(self._moves)
            free(free_index, **kwargs)
            if getattr(allocator, "free_group", None) is None:
                self._name(ids, moves)
            else:
                self._grouped += ids

        table.wrap(allocator, method, free_and_name)
        if hasattr(allocator, "free_group"):
            table.wrap(allocator, "free_group_end", self._note_group)

    @property
    def has_moved(self) -> bool:
        return bool(self._moves or self._unreported)

    def follow(self) -> None:
        """Bring the copy up to date."""
        moves, self._moves = self._moves, []
        for taken, given, whole in moves:
            if whole is not None:
                self._copy = deque(whole.tolist())
            if given is None:
                self.last_take = ids = [self._copy.popleft() for _ in range(taken)]
                self._takes.append(ids)
            else:
                ids = given if isinstance(given, list) else given.tolist()
                if self._to_front:
                    self._copy.extendleft(reversed(ids))
                else:
                    self._copy.extend(ids)
                for listener in self.listeners:
                    listener(ids)
            self._unreported.append((ids, given is None))

    def report(self) -> None:
        """Tell the ledger what has been taken and freed."""
        self.follow()
        unreported, self._unreported = self._unreported, []
        for ids, were_taken in unreported:
            self._ledger.allocate(ids if were_taken else self._forget(self._ledger.name, ids))
            if not were_taken:
                self._ledger.release(dict.fromkeys(ids, False))

    def pop_taken(self, calls: int) -> list[int]:
        """The ids taken since this was last asked, unless that took more than so many calls."""
        ids = list(itertools.chain(*self._takes)) if len(self._takes) <= calls else []
        self._takes.clear()
        return ids

    def free_all_but(self, size: int, kept: Iterable[int]) -> None:
        free = getattr(self._allocator, self._list)
        if lost := {*range(1, size)}.difference(free.tolist(), kept):
            getattr(self._allocator, self._gives_back)(free.new_tensor(sorted(lost)))

    def _note_take(self, take: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.last_take, moves = [], len(self._moves)
        result = self._note(take, *args, **kwargs)
        if len(self._moves) > moves:
            self.follow()
        return result

    def _note(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = getattr(self._allocator, self._list)
        result = call(*args, **kwargs)
        after = getattr(self._allocator, self._list)
        whole = None if before is self._last_seen else before
        if self._supervisor.violated:  # rows and nodes may since name the null page
            whole = before
            setattr(self._allocator, self._list, after := after[after != NULL_BLOCK])
        if (taken := before.numel() - after.numel()) > 0:
            self._moves.append(_Move(taken, whole=whole))
        elif taken:
            given = after[:-taken] if self._to_front else after[taken:]
            self._moves.append(_Move(0, given, whole))
        if taken or whole is None:
            self._last_seen = after
        return result

    def _note_group(self, free_together: Callable[[], None]) -> None:
        moves, pages, self._grouped = len(self._moves), self._grouped, []
        free_together()
        self._name(pages, moves)

    def _name(self, pages: list[int], moves: int) -> None:
        """Note which pages were given back since that many moves, if these can be all of them."""
        if pages and len(self._moves) == moves + 1 and not self._supervisor.violated:
            given = self._moves[-1].given
            if given is not None and len(given) == len(pages):
                self._moves[-1] = self._moves[-1]._replace(given=pages)
