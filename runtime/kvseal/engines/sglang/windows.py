"""The pool of sliding-window layers, which keeps only what a window still covers.

It has pages of its own, and no table. A kernel takes a slot from the request's row, and looks that
up in a mapping from the main pool's slots to this one's. So the check looks the window up too.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvseal.engines.contract import NULL_BLOCK, Numbers, Slots, Supervisor, Ticket, device_at
from kvseal.engines.sglang.patches import WINDOWED
from kvseal.engines.sglang.pool import WINDOWS

Claims = Sequence[tuple[Ticket, list[int]]]


class Windows:
    """Make it once a `FreeList` follows the pool's allocator."""

    def __init__(self, scheduler: Any, supervisor: Supervisor) -> None:
        allocator, cache = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
        self._supervisor, self._spec = supervisor, supervisor.pools[1]
        self._mapping = allocator.full_to_swa_index_mapping
        self._device = device_at(self._mapping.device)
        self._length: int = cache.components[ComponentType.SWA].sliding_window_size
        self._drafts = not scheduler.spec_algorithm.is_none()
        # Each of these would take pages without a call that the free list follows.
        WINDOWED.replace(allocator, "supports_fused_decode_write", False)
        if controller := cache.cache_controller:
            entry, own = (
                controller.mem_pool_host.entry_map[PoolName.SWA],
                allocator.swa_attn_allocator,
            )
            WINDOWED.replace(entry, "device_alloc_fn", own.alloc)
            WINDOWED.replace(entry, "device_free_fn", own.free)

    def claim(self, claims: Claims, taken: list[int], *, shared: bool = False) -> bool:
        """Claim the pages beside these of the main pool. If `taken` has as many, it has those."""
        main = [page for _, pages in claims for page in pages]
        if len(taken) != len(main):
            taken = self._beside(main)
        pages = iter(taken)
        own = [(ticket, list(itertools.islice(pages, len(its)))) for ticket, its in claims]
        if (sound := self._supervisor.claim(WINDOWS, own)) and shared:
            self._supervisor.ledger.spaces[WINDOWS].share(filter(None, taken))
        return sound

    @contextlib.contextmanager
    def looked_up(self, batch: Any, main: Slots) -> Iterator[Slots]:
        """What a step uses, in a table of its own that begins where each window does.

        Whatever a check then takes out of that table is taken out of the mapping.
        """
        size, mapping = self._spec.block_size, self._mapping
        starts = np.maximum(self._computed(batch, main) - self._length, 0) // size * size
        lengths, (height, width) = main.lengths - starts, main.table.shape
        # A prompt's new tokens are checked as destinations, or every row would be as wide as it.
        widest = np.minimum(lengths, lengths - main.new_tokens + 1).max()
        columns = torch.arange(int(widest), device=mapping.device)
        columns = (self._device.upload(starts)[:, None] + columns).clamp_(max=width - 1)
        rows = main.rows.clamp(0, height - 1)[:, None]

        def main_slots() -> torch.Tensor:
            slots = torch.cat([main.table[rows, columns].flatten(), main.destinations])
            return slots.clamp_(0, len(mapping) - 2)  # the last stands for no slot

        found = mapping[main_slots()]
        table, destinations = (checked := found.clone()).split(
            [columns.numel(), len(main.destinations)]
        )
        places = torch.arange(len(rows), device=mapping.device)
        yield Slots(lengths, main.new_tokens, table.view_as(columns), places, destinations)
        # Read again, since a foreign slot in a row is null by now, and its mapping is its owner's.
        mapping.index_fill_(0, main_slots().masked_fill_(checked == found, 0), 0)

    def unmap_all_but(self, kept: Sequence[int]) -> None:
        """Clear the mapping of each page of the main pool that is not among these."""
        by_page = self._mapping[:-1].view(-1, self._spec.block_size)
        by_page[sorted({*range(len(by_page))}.difference(kept))] = 0

    def _computed(self, batch: Any, main: Slots) -> Numbers:
        """How many tokens come before the step's. With a draft, the host knows only a bound."""
        if not self._drafts:
            return main.lengths - main.new_tokens
        if batch.forward_mode.is_extend():
            return np.array(batch.prefix_lens, dtype=np.int64)
        return np.array([request.seqlen - 1 for request in batch.reqs], dtype=np.int64)

    def _beside(self, main: list[int]) -> list[int]:
        """One that is outside the pool is left for the check on the device."""
        size, pages = self._spec.block_size, self._spec.space.size
        found = (self._mapping[::size][self._device.upload(main)] // size).tolist()
        return [page if 0 <= page < pages else NULL_BLOCK for page in found]
