"""The pool of sliding-window layers, which keeps only what a window still covers.

It has pages of its own, and no table. A kernel takes a slot from the request's row, and looks that
up in a mapping from the main pool's slots to this one's. So the check looks the window up too.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvseal.engines.contract import Numbers, Slots, Supervisor, Ticket, Window
from kvseal.engines.sglang.host_mapping import HostMapping
from kvseal.engines.sglang.patches import WINDOWED
from kvseal.engines.sglang.pool import WINDOWS

Claims = Sequence[tuple[Ticket, list[int]]]


class Windows:
    """Make it once a `FreeList` follows the pool's allocator."""

    def __init__(self, scheduler: Any, supervisor: Supervisor, host: HostMapping) -> None:
        allocator, cache = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
        self._supervisor, self._host, self._size = supervisor, host, allocator.page_size
        self._mapping = allocator.full_to_swa_index_mapping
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

    def claim(self, claims: Claims, *, shared: bool = False) -> bool:
        """Claim the pages beside these of the main pool."""
        own = [(ticket, self._host.beside(pages)) for ticket, pages in claims]
        if (sound := self._supervisor.claim(WINDOWS, own)) and shared:
            beside = (page for _, pages in own for page in pages if page)
            self._supervisor.ledger.spaces[WINDOWS].share(beside)
        return sound

    def slots(self, batch: Any, main: Slots) -> Slots:
        """What a batch uses: the main pool's slots from where each window begins, as mapped."""
        starts = (self._computed(batch, main) - self._length) // self._size * self._size
        return main._replace(pool=1, window=Window(self._mapping, starts))

    def unmap_all_but(self, kept: Sequence[int]) -> None:
        """Clear the mapping of each page of the main pool that is not among these."""
        by_page = self._mapping[:-1].view(-1, self._size)
        by_page[sorted({*range(len(by_page))}.difference(kept))] = 0

    def _computed(self, batch: Any, main: Slots) -> Numbers:
        """How many tokens come before the step's. With a draft, the host knows only a bound."""
        if not self._drafts:
            return main.lengths - main.new_tokens
        if batch.forward_mode.is_extend():
            return np.array(batch.prefix_lens, dtype=np.int64)
        return np.array([request.seqlen - 1 for request in batch.reqs], dtype=np.int64)
