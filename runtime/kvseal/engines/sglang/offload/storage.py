"""The back end. HiCache calls it from threads of its own, on every rank."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage
from sglang.srt.runtime_context import get_exec, get_parallel

from kvseal.core.encoding import encode
from kvseal.core.pod import Pod
from kvseal.engines.sglang.offload import keys
from kvseal.engines.sglang.offload.staging import Staging
from kvseal.state.snapshot import ORDERED, UNREADABLE, PolicySnapshot
from kvseal.store import metrics
from kvseal.store.entries import Address, Entries
from kvseal.transfer.budget import Budget

# Raise it when the bytes of a page change their meaning: old entries then become misses.
PAGE_FORMAT = 1
BATCH_BYTES = 32 << 20


class SealedStorage(HiCacheStorage):  # type: ignore[misc]
    def __init__(self, config: Any, _: object) -> None:
        self._config = config
        self._pod = pod = Pod.from_env()
        self._entries = Entries.connect(
            pod.store_url or "", ring=pod.ring, policy=pod.policy, prefix=pod.store_prefix
        )
        self._snapshot = PolicySnapshot(UNREADABLE, None, 0)
        self._spoiled = False

    def register_mem_pool_host(self, pool: Any) -> None:
        self.staging = Staging(pool)
        page, config = self.staging.by_page[0], self._config
        # Where every rank has the same KV, as with MLA, the first writes it and all read it.
        rank, ranks = (0, 1) if config.is_rank_replicated else (config.tp_rank, config.tp_size)
        kernel = get_exec().kernel.attention_backend
        layout = repr(
            (PAGE_FORMAT, type(pool).__name__, pool.layout, pool.dtype, page.shape, kernel)
        )
        self._layout = hashlib.sha256(encode(layout, rank, ranks)).digest()
        self._page_bytes: int = page.nbytes
        self._batch = max(BATCH_BYTES // page.nbytes, 1)
        # The rate is the pod's, and each writer has an equal share of it.
        writers = ranks * get_parallel().dp_size
        self._budget = Budget(lambda: self._snapshot.policy.max_write_rate, page.nbytes * writers)

    # For the scheduler

    def follow(self, snapshot: PolicySnapshot) -> None:
        before, self._snapshot = self._snapshot, snapshot
        if snapshot.ring:
            keys.follow(snapshot.ring)
        if (before.policy, before.ring and before.ring.identity) != (
            snapshot.policy,
            snapshot.ring and snapshot.ring.identity,
        ):
            self.staging.mark_stale(lambda salt, identity: snapshot.bar(salt, identity) in ORDERED)

    def stop_saving(self) -> None:
        """After a violation, nothing says which pages on their way here are sound."""
        self._spoiled = True

    # For HiCache

    def batch_exists(self, names: Sequence[str], _: object = None) -> int:
        return self._entries.count_present(self._addresses(names))

    def batch_get_v1(
        self, names: Sequence[str], slots: torch.Tensor, _: object = None
    ) -> list[bool]:
        addresses, pages, loaded = self._addresses(names), self.staging.pages(slots), 0
        if addresses and (ring := self._snapshot.ring):
            self.staging.note_load(pages, addresses[0].salt, ring.identity)
        while loaded < len(addresses):
            wanted = addresses[loaded : loaded + self._batch]
            count = self._load(wanted, pages[loaded:])
            loaded += count
            if count < len(wanted):
                break
        return [at < loaded for at in range(len(names))]

    def batch_set_v1(
        self, names: Sequence[str], slots: torch.Tensor, _: object = None
    ) -> list[bool]:
        addresses, pages = self._addresses(names), self.staging.pages(slots)
        if not addresses:
            return [True] * len(names)
        allowed = 0 if self._spoiled else self._budget.take(len(addresses))
        for address in addresses[allowed:]:
            reason = "violation" if self._spoiled else "write_rate"
            metrics.tenant(address.salt.tenant_label).drop(reason)
        stored: list[bool] = []
        for start in range(0, allowed, self._batch):
            run = slice(start, min(start + self._batch, allowed))
            stored += self._save(addresses[run], pages[run])
        return stored + [False] * (len(names) - allowed)

    def exists(self, name: str) -> bool:
        return bool(self.batch_exists([name]))

    def close(self) -> None:
        self._entries.close()

    def _unused(self, *_: object) -> None:
        raise NotImplementedError("with interface_v1, HiCache moves pages by their places")

    get = set = batch_get = batch_set = _unused

    def _addresses(self, names: Sequence[str]) -> list[Address]:
        """A call's pages are of one prompt, so all have one or none does."""
        provenance, pages = self._pod.provenance, filter(None, map(keys.parse, names))
        return [Address(salt, provenance, prompt, extra=self._layout) for salt, prompt in pages]

    def _load(self, addresses: list[Address], pages: list[int]) -> int:
        payloads = [np.frombuffer(one, np.uint8) for one in self._entries.get_run(addresses)]
        count = [*(len(one) == self._page_bytes for one in payloads), False].index(False)
        for payload, page in zip(payloads[:count], pages, strict=False):
            target = self.staging.by_page[page]
            np.copyto(target.numpy(), payload.reshape(target.shape))
        for payload in payloads:
            payload.fill(0)
        return count

    def _save(self, addresses: list[Address], pages: list[int]) -> list[bool]:
        rows, by_page = np.empty((len(pages), self._page_bytes), np.uint8), self.staging.by_page
        for row, page in zip(rows, pages, strict=True):
            np.copyto(row.reshape(by_page.shape[1:]), by_page[page].numpy())
        try:
            return self._entries.put_many(list(zip(addresses, rows, strict=True)))
        finally:
            rows.fill(0)
