"""Follows one of SGLang's allocators by how the ends of its free list change.

The list is on the device, where each read is a wait. So each change is only noted, and the notes
are read together, once a step. An id from elsewhere in the list fails its claim.
"""

from collections.abc import Callable, Iterable
from typing import Any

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


class FreeList:
    """`forget` is given the ids that were freed, and returns those that the tree had."""

    def __init__(
        self,
        allocator: Any,
        supervisor: Supervisor,
        space: str,
        forget: Callable[[str, list[int]], list[int]],
    ) -> None:
        self._allocator, self._supervisor, self._forget = allocator, supervisor, forget
        self._ledger: BlockLedger = supervisor.ledger.spaces[space]
        self._list, takes, self._gives_back, self._to_front = ALLOCATORS[type(allocator).__name__]
        self.moves: list[tuple[bool, torch.Tensor]] = []
        """Whether they were taken, and which."""
        for name in (*takes, self._gives_back):
            SCHEDULER.wrap(allocator, name, self._note)

    def read(self) -> None:
        moves, self.moves = self.moves, []
        for taken, numbers in moves:
            ids = numbers.tolist()
            if taken:
                self._ledger.allocate(ids)
            else:
                self._ledger.allocate(self._forget(self._ledger.name, ids))
                self._ledger.release(dict.fromkeys(ids, False))

    def free_all_but(self, size: int, kept: Iterable[int]) -> None:
        free = getattr(self._allocator, self._list)
        if lost := {*range(1, size)}.difference(free.tolist(), kept):
            getattr(self._allocator, self._gives_back)(free.new_tensor(sorted(lost)))

    def _note(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = getattr(self._allocator, self._list)
        result = call(*args, **kwargs)
        after = getattr(self._allocator, self._list)
        if self._supervisor.violated:  # rows and nodes may since name the null page
            setattr(self._allocator, self._list, after := after[after != NULL_BLOCK])
        if (taken := before.numel() - after.numel()) > 0:
            self.moves.append((True, before[:taken]))
        elif taken:
            self.moves.append((False, after[:-taken] if self._to_front else after[taken:]))
        return result
