"""HiCache's storage back end. HiCache calls it from threads of its own, on every rank."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)
from sglang.srt.runtime_context import get_parallel

from kvseal.core.pod import Pod
from kvseal.engines import contract
from kvseal.engines.contract import Budget, Holder, PagedStaging, Supervisor
from kvseal.engines.patches import nothing
from kvseal.engines.sglang.offload import keys
from kvseal.engines.sglang.offload.returning import ReturningPages
from kvseal.engines.sglang.offload.stored_pool import StoredPool
from kvseal.engines.sglang.patches import STORE


class SealedStorage(HiCacheStorage):  # type: ignore[misc]
    requires_rank_local_backup = True
    register_mem_pool_host = register_mem_host_pool_v2 = nothing

    def __init__(self, config: Any, _: object) -> None:
        STORE.subclass(SealedStorage)
        self._config, self._pod = config, Pod.from_env()
        self._entries = contract.connect(self._pod)
        self._pools: dict[str, StoredPool] = {}
        # A pool with slots of its own, and those that go by its slots. They are saved as one.
        self._together: defaultdict[str, list[StoredPool]] = defaultdict(list)
        self.stagings: list[PagedStaging] = []

    def bind(self, supervisor: Supervisor, cache: Any) -> None:
        """Call it once HiCache has made all its pools."""
        self._supervisor, group = supervisor, cache.cache_controller.mem_pool_host
        sources = {spec.pool_name: spec.indices_from_pool for spec in cache.sidecar_pool_specs}
        for entry in group.entries:
            source = sources.get(entry.name, entry.name)
            self._pools[entry.name] = pool = StoredPool(
                entry, group.get_pool(source), self._config, self._entries, self._pod.provenance
            )
            self._together[source].append(pool)
            self.stagings += pool.host.stagings
        # The rate is the pod's, and each data-parallel group has an equal share of it.
        self._budget = Budget(supervisor.ledger, get_parallel().num_dp_ranks)
        self.returning = ReturningPages(supervisor, self._budget, cache)
        supervisor.followers += [keys.follow, *(staging.follow for staging in self.stagings)]
        supervisor.staged = lambda: sum(staging.stale() for staging in self.stagings)
        STORE.wrap(cache, "_handle_prefetch_result", functools.partial(_forget_misses, cache))

    def zero_all(self) -> None:
        for pool in self._pools.values():
            pool.host.zero_all()

    # The model's own KV

    def batch_exists(self, names: Sequence[str], _: object = None) -> int:
        salt, prompts = keys.parse(names)
        return self._pools[PoolName.KV].leading(salt, prompts) if salt else 0

    def batch_get_v1(self, names: Sequence[str], slots: torch.Tensor, _: Any = None) -> list[bool]:
        return self._load(PoolName.KV, names, slots)

    def batch_set_v1(self, names: Sequence[str], slots: torch.Tensor, _: Any = None) -> list[bool]:
        return self._save(PoolName.KV, names, slots)

    # The other pools

    def batch_exists_v2(self, names: Sequence[str], transfers: Any, _: object = None) -> Any:
        """How many pages each pool has, and how many make a hit in them all."""
        (salt, prompts), pages = keys.parse(names), self.batch_exists(names)
        if not (salt and pages):
            return PoolTransferResult(0, {}, [])
        found, hits = {PoolName.KV: pages}, set(range(1, pages + 1))
        for one in transfers:
            pool = self._pools[one.name]
            if one.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                ends = pool.ends(salt, prompts[:pages], len(one.keys or ()) or 1)
            else:
                ends = list(range(1, pool.leading(salt, prompts[:pages]) + 1))
            found[one.name] = max(ends, default=0)
            hits.intersection_update(ends)
        return PoolTransferResult(max(hits, default=0), found, sorted(hits))

    def batch_get_v2(self, transfers: Any, extra_info: object = None) -> dict[str, list[bool]]:
        return {one.name: self._load(one.name, one.keys, one.host_indices) for one in transfers}

    def batch_set_v2(self, transfers: Any, extra_info: object = None) -> dict[str, list[bool]]:
        return {one.name: self._save(one.name, one.keys, one.host_indices) for one in transfers}

    def _load(self, pool: str, names: Sequence[str], slots: torch.Tensor) -> list[bool]:
        (salt, prompts), loaded = keys.parse(names), 0
        if salt and (ring := self._supervisor.ledger.snapshot.ring):
            loaded = self._pools[pool].load(Holder(salt, ring.identity), prompts, slots)
        return [at < loaded for at in range(len(names))]

    def _save(self, pool: str, names: Sequence[str], slots: torch.Tensor) -> list[bool]:
        (salt, prompts), pools = keys.parse(names), self._together.get(pool, ())
        if not (salt and any(one.writes for one in pools)):
            return [True] * len(names)
        # After a violation, nothing says which pages on their way here are sound.
        spoiled, size = self._supervisor.violated, sum(one.page_bytes for one in pools)
        asked = salt.tenant_label, self.returning.returns(names), len(names), size
        allowed = 0 if spoiled else self._budget.take(*asked)
        contract.count_dropped(salt, "violation" if spoiled else "write_rate", len(names) - allowed)
        saved = [one.save(salt, prompts[:allowed], slots) for one in pools]
        return [*map(all, zip(*saved, strict=True)), *[False] * (len(names) - allowed)]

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
