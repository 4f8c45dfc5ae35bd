"""One of HiCache's pools in the sealed store: an entry for each page of each of its buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.runtime_context import get_exec

from kvseal.core.boundary import Provenance
from kvseal.core.salt import Salt
from kvseal.engines.contract import BlockFormat, BlockStore, Holder, PagedStaging
from kvseal.engines.launch import draft
from kvseal.engines.sglang.offload.host_pool import HostPool

# Raise it when the bytes of a page change their meaning: old entries then become misses.
PAGE_FORMAT = 1
# Beside a model whose ranks all have the same KV, these are the same on every rank too.
REPLICATED = {"MLATokenToKVPoolHost", "DSAIndexerPoolHost"}


class StoredPool:
    """`entry` is HiCache's record of the pool, and `source` the pool whose slots it goes by."""

    def __init__(
        self, entry: Any, source: Any, config: Any, entries: Any, provenance: Provenance
    ) -> None:
        pool, self._entries = entry.host_pool, entries
        self.host = HostPool(pool, source)
        # Where every rank has the same pages, as with MLA, the first writes them and all read them.
        is_replicated = config.is_rank_replicated and type(pool).__name__ in REPLICATED
        rank, ranks = (0, 1) if is_replicated else (config.tp_rank, config.tp_size)
        self.writes = rank == config.tp_rank
        self._parts: list[tuple[PagedStaging, BlockStore]] = []
        for number, staging in enumerate(self.host.stagings):
            page, kernel = staging.by_page[0], get_exec().kernel.attention_backend
            layout = PAGE_FORMAT, type(pool).__name__, pool.layout, pool.dtype, page.shape, kernel
            which = () if entry.name == PoolName.KV else (str(entry.name), number, draft.stamped())
            form = BlockFormat.of(page.nbytes, repr(layout), rank, ranks, *which)
            self._parts.append((staging, BlockStore(entries, provenance, form)))
        self.page_bytes = ranks * sum(store.block_bytes for _, store in self._parts)
        """What all the ranks together write of one page."""

    def leading(self, salt: Salt, prompts: Sequence[bytes]) -> int:
        """How many of the pages are there, up to the first that is not."""
        count: Callable[..., int] = self._entries.count_present
        return min(count(store.addresses(salt, prompts)) for _, store in self._parts)

    def ends(self, salt: Salt, prompts: Sequence[bytes], needed: int) -> list[int]:
        """Each number of pages whose last `needed` are there: a window's, or one for a state."""
        present = self._entries.which_present
        parts = [present(store.addresses(salt, prompts)) for _, store in self._parts]
        ends, run = [], 0
        for pages, there in enumerate(zip(*parts, strict=True), 1):
            run = run + 1 if all(there) else 0
            if run >= min(needed, pages):
                ends.append(pages)
        return ends

    def load(self, holder: Holder, prompts: Sequence[bytes], slots: torch.Tensor) -> int:
        """Stage the pages up to the first miss. Returns how many."""
        pages, wanted = self.host.pages(slots), len(prompts)
        for staging, store in self._parts:
            staging.note_load(pages, holder)
            loaded = 0
            while loaded < wanted:
                run = slice(loaded, min(loaded + store.batch, wanted))
                loaded += store.load(holder.salt, prompts[run], staging.targets(pages[run]))
                if loaded < run.stop:
                    wanted = loaded
        return wanted

    def save(self, salt: Salt, prompts: Sequence[bytes], slots: torch.Tensor) -> list[bool]:
        """Seal a page for each prompt, and say whether this rank did its part of each."""
        pages, stored = self.host.pages(slots), [True] * len(prompts)
        for staging, store in self._parts if self.writes else ():
            for start in range(0, len(prompts), store.batch):
                run = slice(start, min(start + store.batch, len(prompts)))
                saved = store.save(salt, prompts[run], staging.gather(pages[run]))
                stored[run] = map(all, zip(stored[run], saved, strict=True))
        return stored
