"""Follows one of SGLang's allocators by how the ends of its free list change.

The list is on the device, where each read is a wait, so a copy of it is kept on the host. Ids are
read only when they are given back, and not even then if the host knows them. The copy is never
trusted: a request is granted what the copy says, and the device's check fails it on any other id.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from kvseal.engines.contract import NULL_BLOCK, BlockLedger, Supervisor
from kvseal.engines.sglang.patches import SCHEDULER

# By allocator: its list, what takes from its front, what gives back, and whether to the front.
_TAKES = ("alloc", "alloc_extend", "alloc_decode")
ALLOCATORS = {
    "TokenToKVPoolAllocator": ("free_pages", _TAKES, "free", False),
    "PagedTokenToKVPoolAllocator": ("free_pages", _TAKES, "_release_page_ids", True),
    "MambaSlotAllocator": ("free_slots", ("_do_alloc",), "free", False),
}


class _Move(NamedTuple):
    taken: int
    """How many ids left the list's front."""
    given: torch.Tensor | list[int] | None = None
    whole: torch.Tensor | None = None
    """The list as it was before, if something else had changed it."""


class FreeList:
    """`forget` is given the ids that were freed, and returns those that the tree had.

    `known` gives the pages of some slots, if that takes no read.
    """

    def __init__(
        self,
        allocator: Any,
        supervisor: Supervisor,
        space: str,
        forget: Callable[[str, list[int]], list[int]],
        known: Callable[[torch.Tensor], list[int] | None],
    ) -> None:
        self._allocator, self._supervisor, self._forget = allocator, supervisor, forget
        self._ledger: BlockLedger = supervisor.ledger.spaces[space]
        self._list, takes, self._gives_back, self._to_front = ALLOCATORS[type(allocator).__name__]
        self.moves: list[_Move] = []
        self._last_seen = getattr(allocator, self._list)
        self._copy: deque[int] = deque(self._last_seen.tolist())
        self._takes: list[list[int]] = []
        self._known = known
        self._grouped: list[int] = []  # known pages, which SGLang will free together
        for name in (*takes, self._gives_back):
            SCHEDULER.wrap(allocator, name, self._note)
        if self._list == "free_pages":
            SCHEDULER.wrap(allocator, "free_segment", self._note_pages)
            SCHEDULER.wrap(allocator, "free_group_end", self._note_group)

    def read(self) -> None:
        moves, self.moves = self.moves, []
        for taken, given, whole in moves:
            if whole is not None:
                self._copy = deque(whole.tolist())
            if given is None:
                ids = [self._copy.popleft() for _ in range(taken)]
                self._ledger.allocate(ids)
                self._takes = [*self._takes[:1], ids]
                continue
            ids = given if isinstance(given, list) else given.tolist()
            if self._to_front:
                self._copy.extendleft(reversed(ids))
            else:
                self._copy.extend(ids)
            self._ledger.allocate(self._forget(self._ledger.name, ids))
            self._ledger.release(dict.fromkeys(ids, False))

    def only_take(self) -> list[int]:
        """The ids that have been taken since this was last asked, if one call took them all."""
        takes, self._takes = self._takes, []
        return takes[0] if len(takes) == 1 else []

    def free_all_but(self, size: int, kept: Iterable[int]) -> None:
        free = getattr(self._allocator, self._list)
        if lost := {*range(1, size)}.difference(free.tolist(), kept):
            getattr(self._allocator, self._gives_back)(free.new_tensor(sorted(lost)))

    def _note(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = getattr(self._allocator, self._list)
        result = call(*args, **kwargs)
        after = getattr(self._allocator, self._list)
        whole = None if before is self._last_seen else before
        if self._supervisor.violated:  # rows and nodes may since name the null page
            whole = before
            setattr(self._allocator, self._list, after := after[after != NULL_BLOCK])
        if (taken := before.numel() - after.numel()) > 0:
            self.moves.append(_Move(taken, whole=whole))
        elif taken:
            given = after[:-taken] if self._to_front else after[taken:]
            self.moves.append(_Move(0, given, whole))
        if taken or whole is None:
            self._last_seen = after
        return result

    def _note_pages(self, free: Callable[..., None], free_index: Any, **kwargs: Any) -> None:
        moves, pages = len(self.moves), self._known(free_index) or []
        free(free_index, **kwargs)
        if self._allocator.free_group is None:
            self._name(pages, moves)
        else:
            self._grouped += pages

    def _note_group(self, free_together: Callable[[], None]) -> None:
        moves, pages, self._grouped = len(self.moves), self._grouped, []
        free_together()
        self._name(pages, moves)

    def _name(self, pages: list[int], moves: int) -> None:
        """Note which pages were given back since that many moves, if these can be all of them."""
        if pages and len(self.moves) == moves + 1 and not self._supervisor.violated:
            given = self.moves[-1].given
            if given is not None and len(given) == len(pages):
                self.moves[-1] = self.moves[-1]._replace(given=pages)
