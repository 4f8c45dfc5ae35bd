"""The worker's half: moves blocks, while other threads do the sealing and talk to the store.

Only the model's thread touches the pool, and only if the blocks' lease still stands. A save is
copied out in the step that asks for it, and a load is copied in before it is reported. So a slow
store can never seal, or overwrite, a block that has since gone to someone else.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from kvseal.core.boundary import Provenance
from kvseal.engines.vllm.offload.pool import Pool
from kvseal.engines.vllm.offload.transfer import Transfer
from kvseal.state.guard import RankGuard
from kvseal.store import metrics
from kvseal.store.entries import Entries

log = logging.getLogger(__name__)

BATCH_BYTES = 32 << 20
# Saves past this much waiting are dropped, so a slow store costs hits and not memory.
BACKLOG_BYTES = 1 << 30
# A load that gets no further for this long is recomputed.
STALL_SECONDS = 2.0


@dataclass
class _Load:
    batches: deque[tuple[Transfer, Future[torch.Tensor | None]]]
    deadline: float


class Mover:
    def __init__(
        self,
        entries: Entries,
        provenance: Provenance,
        pool: Pool,
        layout: bytes,
        guard: RankGuard,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._entries = entries
        self._provenance = provenance
        self._pool = pool
        self._layout = layout
        self._guard = guard
        self._clock = clock
        self._batch = max(BATCH_BYTES // pool.block_bytes, 1)
        self._loads: dict[str, _Load] = {}
        self._saves: deque[tuple[int, Future[None]]] = deque()
        self._backlog = 0
        self._closed = False
        self._readers = ThreadPoolExecutor(2, "kvseal-load")
        self._writer = ThreadPoolExecutor(1, "kvseal-save")
        # Apart from those two, so that a slow store keeps no plaintext waiting to be zeroed.
        self._wiper = ThreadPoolExecutor(1, "kvseal-wipe")

    def save(self, transfer: Transfer) -> None:
        """Call it in the step that was given the transfer, after the forward pass."""
        while self._saves and self._saves[0][1].done():
            size, saved = self._saves.popleft()
            self._backlog -= size
            _log_failure("save", saved)
        reason = None if self._guard.holds(transfer.lease, transfer.blocks) else "lease"
        for batch in transfer.batches(self._batch):
            # Nothing after a gap could be loaded, so one dropped batch takes the rest with it.
            if reason := reason or self._stage(batch):
                _count_dropped(batch, reason)
        self._writer.submit(self._guard.save_ended)

    def start_load(self, transfer: Transfer) -> None:
        batches = deque(
            (batch, self._readers.submit(self._open, batch))
            for batch in transfer.batches(self._batch)
        )
        self._loads[transfer.request_id] = _Load(batches, self._clock() + STALL_SECONDS)

    def finish_loads(self) -> dict[str, bool]:
        """The loads that have ended, each exactly once, and whether they worked."""
        ended = {}
        for request_id, load in list(self._loads.items()):
            if (worked := self._advance(load)) is not None:
                ended[request_id] = worked
                del self._loads[request_id]
                _discard(load)
        return ended

    def close(self) -> None:
        """Waiting saves are not sent, and their copies are zeroed."""
        self._closed = True
        for load in self._loads.values():
            _discard(load)
        for threads in (self._readers, self._writer, self._wiper):
            threads.shutdown(wait=False)

    def _stage(self, batch: Transfer) -> str | None:
        """Returns why it could not."""
        size = len(batch.blocks) * self._pool.block_bytes
        if self._backlog + size > BACKLOG_BYTES:
            return "backlog"
        try:
            rows = self._pool.read(batch.blocks)
        except torch.OutOfMemoryError:
            return "memory"
        self._saves.append((size, self._writer.submit(self._seal, batch, rows)))
        self._backlog += size
        return None

    def _advance(self, load: _Load) -> bool | None:
        while load.batches and load.batches[0][1].done():
            batch, opened = load.batches[0]
            if _log_failure("load", opened) or (rows := opened.result()) is None:
                return False
            if not self._guard.holds(batch.lease, batch.blocks):
                return False
            try:
                wipe = self._pool.write(batch.blocks, rows)
            except torch.OutOfMemoryError:
                log.warning("dropped a load: the device has no memory to stage it")
                return False
            self._wiper.submit(wipe)
            load.batches.popleft()
            load.deadline = self._clock() + STALL_SECONDS
        if not load.batches:
            return True
        return None if self._clock() < load.deadline else False

    def _seal(self, batch: Transfer, copied: Callable[[], torch.Tensor]) -> None:
        rows = copied().numpy()
        try:
            if not self._guard.vouches_for(batch.lease.step):
                _count_dropped(batch, "violation")
            elif not self._closed:
                addresses = batch.addresses(self._provenance, self._layout)
                self._entries.put_many(list(zip(addresses, rows, strict=True)))
        finally:
            rows.fill(0)

    def _open(self, batch: Transfer) -> torch.Tensor | None:
        payloads = self._entries.get_many(batch.addresses(self._provenance, self._layout))
        opened = [np.frombuffer(one, np.uint8) for one in payloads if one is not None]
        try:
            if [len(one) for one in opened] != [self._pool.block_bytes] * len(payloads):
                return None
            rows = self._pool.staging(len(opened))
            np.stack(opened, out=rows.numpy())
            return rows
        finally:
            for one in opened:
                one.fill(0)


def _discard(load: _Load) -> None:
    for _, opened in load.batches:
        if not opened.cancel():
            opened.add_done_callback(_wipe)


def _wipe(opened: Future[torch.Tensor | None]) -> None:
    if not opened.exception() and (rows := opened.result()) is not None:
        rows.zero_()


def _count_dropped(batch: Transfer, reason: str) -> None:
    for _ in batch.blocks:
        metrics.tenant(batch.salt.tenant_label).drop(reason)


def _log_failure(kind: str, done: Future[torch.Tensor | None] | Future[None]) -> bool:
    if error := done.exception():
        log.error("dropped a %s: %s", kind, type(error).__name__)
    return error is not None
