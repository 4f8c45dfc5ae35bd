"""HiCache's storage back end. HiCache calls it from threads of its own, on every rank."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolName
from sglang.srt.runtime_context import get_exec, get_parallel

from kvseal.core.pod import Pod
from kvseal.engines import contract
from kvseal.engines.contract import BlockFormat, BlockStore, Budget, Holder, Supervisor
from kvseal.engines.sglang.offload import keys
from kvseal.engines.sglang.offload.host_pool import HostPool
from kvseal.engines.sglang.offload.returning import ReturningPages
from kvseal.engines.sglang.patches import STORE

# Raise it when the bytes of a page change their meaning: old entries then become misses.
PAGE_FORMAT = 1


class SealedStorage(HiCacheStorage):  # type: ignore[misc]
    def __init__(self, config: Any, _: object) -> None:
        STORE.subclass(SealedStorage)
        self._pod = Pod.from_env()
        self._entries = contract.connect(self._pod)
        # Where every rank has the same KV, as with MLA, the first writes it and all read it.
        self._share = (0, 1) if config.is_rank_replicated else (config.tp_rank, config.tp_size)

    def register_mem_pool_host(self, pool: Any) -> None:
        self.host = HostPool(pool)
        page, kernel = self.host.staging.by_page[0], get_exec().kernel.attention_backend
        layout = PAGE_FORMAT, type(pool).__name__, pool.layout, pool.dtype, page.shape, kernel
        form = BlockFormat.of(page.nbytes, repr(layout), *self._share)
        self._store = BlockStore(self._entries, self._pod.provenance, form)

    def bind(self, supervisor: Supervisor, cache: Any) -> None:
        self._supervisor = supervisor
        # The rate is the pod's, and each writer has an equal share of it.
        self._budget = Budget(supervisor.ledger, self._share[1] * get_parallel().dp_size)
        self.returning = ReturningPages(supervisor, self._budget, cache.page_size)
        supervisor.followers += [keys.follow, self.host.staging.follow]
        supervisor.staged = self.host.staging.stale
        STORE.wrap(cache, "_handle_prefetch_result", functools.partial(_forget_misses, cache))

    def batch_exists(self, names: Sequence[str], _: object = None) -> int:
        salt, prompts = keys.parse(names)
        return self._entries.count_present(self._store.addresses(salt, prompts)) if salt else 0

    def batch_get_v1(self, names: Sequence[str], slots: torch.Tensor, _: Any = None) -> list[bool]:
        (salt, prompts), pages, loaded = keys.parse(names), self.host.pages(slots), 0
        if salt and (ring := self._supervisor.ledger.snapshot.ring):
            self.host.staging.note_load(pages, Holder(salt, ring.identity))
        while salt and loaded < len(prompts):
            run = slice(loaded, min(loaded + self._store.batch, len(prompts)))
            loaded += self._store.load(salt, prompts[run], self.host.staging.targets(pages[run]))
            if loaded < run.stop:
                break
        return [at < loaded for at in range(len(names))]

    def batch_set_v1(self, names: Sequence[str], slots: torch.Tensor, _: Any = None) -> list[bool]:
        (salt, prompts), pages, store = keys.parse(names), self.host.pages(slots), self._store
        if not salt:
            return [True] * len(names)
        # After a violation, nothing says which pages on their way here are sound.
        spoiled = self._supervisor.violated
        asked = salt.tenant_label, self.returning.returns(names), len(names), store.block_bytes
        allowed = 0 if spoiled else self._budget.take(*asked)
        contract.count_dropped(salt, "violation" if spoiled else "write_rate", len(names) - allowed)
        stored: list[bool] = []
        for start in range(0, allowed, store.batch):
            run = slice(start, min(start + store.batch, allowed))
            stored += store.save(salt, prompts[run], self.host.staging.gather(pages[run]))
        return stored + [False] * (len(names) - allowed)

    def exists(self, name: str) -> bool:
        return bool(self.batch_exists([name]))

    def close(self) -> None:
        self._entries.close()

    def _unused(self, *_: object) -> None:
        raise NotImplementedError("with interface_v1, HiCache moves pages by their places")

    get = set = batch_get = batch_set = _unused


def _forget_misses(cache: Any, handle: Callable[[Any], None], operation: Any) -> None:
    """Take what did not load out of HiCache's existence cache, or it would never be replaced."""
    loaded = operation.completed_tokens // cache.page_size
    cache.storage_existence_cache.pool(PoolName.KV).invalidate_beyond(operation.hash_value, loaded)
    handle(operation)
