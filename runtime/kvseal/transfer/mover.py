"""A rank's half of a transfer: it moves blocks, while other threads seal and talk to the store.

Only the model's thread asks for a copy, and only if the blocks' lease still stands. The guard then
puts their next scrub after that copy. So a slow store or a slow stream can never seal, or
overwrite, a block that has since gone to someone else.
"""

import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from kvseal.state.device import Event
from kvseal.state.guard import RankGuard
from kvseal.state.kernels import choice
from kvseal.state.pools import PoolKind
from kvseal.transfer.channel import Channel
from kvseal.transfer.layout import Layout
from kvseal.transfer.plan import Transfer
from kvseal.transfer.slabs import Slabs
from kvseal.transfer.store import BlockStore, count_dropped

log = logging.getLogger(__name__)

# Saves past this much waiting are dropped, so a slow store costs hits and not memory.
BACKLOG_BYTES = 1 << 30
# Loads past this much in host memory wait their turn.
OPEN_BYTES = 512 << 20
# A load that has asked the store, and gets no further for this long, is recomputed.
STALL_SECONDS = 2.0


@dataclass
class _Load:
    """All of one request's loads, which work or fail together."""

    scrubbed: Event
    """When the model's stream has done with what the blocks held before."""
    deadline: float = 0.0
    """For the first of its `batches`. A wait for room is no fault of the store's, and has none."""
    written: Event | None = None
    waiting: deque[Transfer] = field(default_factory=deque)
    """The batches that the store has not been asked for yet."""
    batches: deque[tuple[Transfer, Future[torch.Tensor | None]]] = field(default_factory=deque)


class Mover:
    """`layouts` and `stores` have one for each pool."""

    def __init__(
        self,
        guard: RankGuard,
        layouts: Sequence[Layout],
        stores: Sequence[BlockStore],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._guard, self._device, self._stores = guard, guard.device, stores
        self._pools = [choice.copier(layout.views, self._device) for layout in layouts]
        sizes = [store.batch * store.block_bytes for store in stores]
        # Apart, or a few slow saves could each keep a slab that loads have done with.
        self._save_slabs = Slabs(self._device, max(sizes, default=0))
        self._load_slabs = Slabs(self._device, max(sizes, default=0))
        self.loading = Channel(self._device, max(sizes, default=0))
        # The model waits for a checkpoint's copy, which therefore stands in line behind no other.
        lines = [spec.kind is PoolKind.CHECKPOINT for spec in guard.specs]
        largest = dict(sorted(zip(lines, sizes, strict=True)))
        channels = {line: Channel(self._device, size) for line, size in largest.items()}
        self.saving = [channels[line] for line in lines]
        self._clock = clock
        self._loads: dict[str, _Load] = {}
        # The wiper hands on the room that it has made, or loads would move once in two steps.
        self._loads_lock = threading.RLock()
        self._saves: deque[tuple[int, Future[None]]] = deque()
        self._backlog = self._open_bytes = 0
        self._wiped: deque[Transfer] = deque()  # batches of loads, which any thread may add
        self._closed = False
        self._wiper = self._device.threads(1, "kvseal-staging")
        self._readers = self._device.threads(2, "kvseal-load")
        self._writer = self._device.threads(1, "kvseal-save")

    def save(self, transfers: Iterable[Transfer]) -> None:
        """Copy a step's saves out. Call it in that step, after the forward pass."""
        computed = self._device.mark()
        for transfer in transfers:
            self._retire_saves()
            reason = None if self._holds(transfer) else "lease"
            for batch in self._batches(transfer):
                # Nothing after a gap could be loaded, so one dropped batch takes the rest with it.
                if reason := reason or self._stage(batch, computed):
                    count_dropped(batch.salt, reason, len(batch.blocks))
            self._writer.submit(self._guard.save_ended)

    def start_loads(self, transfers: Iterable[Transfer]) -> None:
        """Call it in the step that grants their blocks, after that step's scrub."""
        scrubbed = self._device.mark()
        with self._loads_lock:
            for transfer in transfers:
                load = self._loads.setdefault(transfer.request_id, _Load(scrubbed))
                load.scrubbed = scrubbed
                load.waiting += self._batches(transfer)
            self._open_more()

    def finish_loads(self) -> dict[str, bool]:
        """The requests whose loads have ended, each exactly once, and whether they worked."""
        ended = {}
        with self._loads_lock:
            # Those that wait behind a stalled store fail with the first, and not each in its turn.
            stalled = any(map(self._is_overdue, self._loads.values()))
            for request_id, load in list(self._loads.items()):
                shut_out = stalled and load.waiting and not load.batches
                if (worked := False if shut_out else self._advance(load)) is not None:
                    ended[request_id] = worked
                    self._discard(self._loads.pop(request_id))
                    if load.written and not worked:  # the engine now computes into the same blocks
                        self._device.follow(load.written)
            self._open_more()
        return ended

    @property
    def is_opening(self) -> bool:
        """Whether a load is still waiting for the store."""
        with self._loads_lock:
            return any(not one.done() for load in self._loads.values() for _, one in load.batches)

    def close(self) -> None:
        """Stop. Waiting saves are not sent, and their copies are zeroed."""
        self._closed = True
        with self._loads_lock:
            for load in self._loads.values():
                self._discard(load)
        self._readers.shutdown(wait=False)
        self._writer.shutdown(wait=False)
        self._wiper.shutdown(wait=False)

    def _holds(self, transfer: Transfer) -> bool:
        return self._guard.holds(transfer.pool, transfer.lease, transfer.blocks)

    def _batches(self, transfer: Transfer) -> list[Transfer]:
        return transfer.batches(self._stores[transfer.pool].batch)

    def _size(self, batch: Transfer) -> int:
        return len(batch.blocks) * self._pools[batch.pool].block_bytes

    def _retire_saves(self) -> None:
        while self._saves and self._saves[0][1].done():
            size, saved = self._saves.popleft()
            self._backlog -= size
            _log_failure("save", saved)

    def _stage(self, batch: Transfer, computed: Event) -> str | None:
        """Have a batch copied out for the writer. Returns why it could not be."""
        pool, channel = self._pools[batch.pool], self.saving[batch.pool]
        if self._backlog + (size := self._size(batch)) > BACKLOG_BYTES:
            return "backlog"
        try:
            rows = self._new_rows(self._save_slabs, batch)
        except RuntimeError:  # the driver would pin no more
            return "memory"
        try:
            gathered = channel.read(pool, batch.blocks, rows, computed)
        except torch.OutOfMemoryError:
            self._wipe_after(rows, channel.mark())
            return "memory"
        if self._guard.specs[batch.pool].kind is PoolKind.CHECKPOINT:
            self._device.follow(gathered)  # the next step may carry on in the same block
        else:
            self._guard.lend(batch.pool, batch.blocks, gathered)
        self._saves.append((size, self._writer.submit(self._seal, batch, rows, channel.mark())))
        self._backlog += size
        return None

    def _open_more(self) -> None:
        """Ask the store for a batch of each load in turn, as far as there is room for them."""
        while self._wiped:
            self._open_bytes -= self._size(self._wiped.popleft())
        waiting = (load for load in self._loads.values() if load.waiting)
        turns = deque(sorted(waiting, key=lambda load: len(load.batches)))
        while turns:
            load = turns.popleft()
            size = self._size(load.waiting[0])
            if self._open_bytes and self._open_bytes + size > OPEN_BYTES:
                return
            self._open_bytes += size
            if not load.batches:
                load.deadline = self._clock() + STALL_SECONDS
            batch = load.waiting.popleft()
            load.batches.append((batch, self._readers.submit(self._open, batch)))
            if load.waiting:
                turns.append(load)

    def _give_room(self, batch: Transfer) -> None:
        with self._loads_lock:
            self._wiped.append(batch)
            self._open_more()

    def _is_overdue(self, load: _Load) -> bool:
        is_asking = bool(load.batches) and not load.batches[0][1].done()
        return is_asking and self._clock() >= load.deadline

    def _advance(self, load: _Load) -> bool | None:
        while load.batches and load.batches[0][1].done():
            batch, opened = load.batches[0]
            if _log_failure("load", opened) or (rows := opened.result()) is None:
                return False
            if not self._holds(batch):
                return False
            load.batches.popleft()
            try:
                self.loading.write(self._pools[batch.pool], batch.blocks, rows, load.scrubbed)
            except torch.OutOfMemoryError:
                log.warning("dropped a load: the device has no memory to stage it")
                return False
            finally:
                load.written = self.loading.mark()
                self._guard.lend(batch.pool, batch.blocks, load.written)
                self._wipe_after(rows, load.written)
                self._wiper.submit(self._give_room, batch)
            load.deadline = self._clock() + STALL_SECONDS
        if not (load.batches or load.waiting):
            return True if load.written is None or load.written.query() else None
        return False if self._is_overdue(load) else None

    def _discard(self, load: _Load) -> None:
        load.waiting.clear()
        for batch, opened in load.batches:
            opened.cancel()
            opened.add_done_callback(functools.partial(self._wipe, batch))

    def _wipe(self, batch: Transfer, opened: Future[torch.Tensor | None]) -> None:
        if not (opened.cancelled() or opened.exception()) and (rows := opened.result()) is not None:
            rows.zero_()
        self._wiped.append(batch)

    def _new_rows(self, slabs: Slabs, batch: Transfer) -> torch.Tensor:
        return slabs.rows(len(batch.blocks), self._pools[batch.pool].block_bytes)

    def _wipe_after(self, rows: torch.Tensor, copied: Event) -> None:
        self._wiper.submit(copied.synchronize)
        self._wiper.submit(rows.zero_)

    def _seal(self, batch: Transfer, staged: torch.Tensor, copied: Event) -> None:
        rows, sent = staged.numpy(), False
        try:
            copied.synchronize()
            if not self._guard.vouches_for(batch.lease.step):
                count_dropped(batch.salt, "violation", len(batch.blocks))
            elif sent := not self._closed:
                self._stores[batch.pool].save(batch.salt, batch.fingerprints, rows)
        finally:
            if not sent:
                rows.fill(0)

    def _open(self, batch: Transfer) -> torch.Tensor | None:
        rows = self._new_rows(self._load_slabs, batch)
        loaded = self._stores[batch.pool].load(batch.salt, batch.fingerprints, list(rows.numpy()))
        if loaded == len(rows):
            return rows
        rows[:loaded].zero_()
        return None


def _log_failure(kind: str, done: Future[torch.Tensor | None] | Future[None]) -> bool:
    if error := done.exception():
        log.error("dropped a %s: %s", kind, type(error).__name__)
    return error is not None
