"""Trials of the order of streams. Each holds one stream back, so that a missing wait would show.

A trial is given the device, and a way to stall its current stream. A missing wait raises `Failed`,
and a needless one is only slow.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

from kvseal.doctor.rank import Rank, wait_until
from kvseal.doctor.result import Figure, require
from kvseal.state.device import Device
from kvseal.state.pools import PoolKind
from kvseal.transfer.channel import Channel

# In its context, work that is put on the stream which was current at its start does not run.
Stall = Callable[[], contextlib.AbstractContextManager[object]]
BLOCKS, BYTES = 4, 256
BEFORE, MINE, THEIRS = 1, 2, 3


class _Bench:
    def __init__(self, device: Device, kind: PoolKind) -> None:
        self.device, self.pool = device, device.buffer(BLOCKS, BYTES).fill_(BEFORE)
        self.rank = Rank([self.pool], BLOCKS, kind)
        # The first use of a kernel or of pinned memory may wait for the whole device.
        self.compute(3, MINE)
        self.rank.save([3], "stored")
        self.rank.wait_for_saves()
        self.rank.load([2], "stored")
        require(self.rank.wait_for_load(), "a load failed")
        self.rank.hand_over([2])
        device.synchronize()

    def compute(self, block: int, value: int) -> None:
        self.device.launch(self.pool[block].fill_, value)

    def holds(self, block: int, value: int) -> bool:
        self.device.synchronize()
        return bool((self.pool[block] == value).all())

    def has_stored(self, value: int) -> bool:
        self.rank.wait_for_saves()
        return self.rank.stored(1) == [bytes([value]) * BYTES]

    def queue_load(self) -> None:
        """Have the copy into block 1 asked for."""
        self.rank.load([1], "stored")
        wait_until(lambda: not self.rank.mover.is_opening)
        require(not self.rank.mover.finish_loads(), "a load was reported before its copy")


@contextlib.contextmanager
def _bench(device: Device, kind: PoolKind = PoolKind.PREFIX) -> Iterator[_Bench]:
    with contextlib.closing((made := _Bench(device, kind)).rank):
        yield made


@contextlib.contextmanager
def _stalled(channel: Channel, stall: Stall) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with channel.stream():
            stack.enter_context(stall())
        yield


def _host_goes_on(device: Device, stall: Stall) -> Figure:
    with _bench(device) as bench, stall():
        stalled = device.mark()
        bench.rank.hand_over([3])
        bench.rank.save([1])
        return Figure("", meets_aim=not stalled.query())


def _scrubs_in_a_row(device: Device, stall: Stall) -> None:
    with _bench(device) as bench:
        with stall():
            bench.rank.hand_over([1])
            bench.rank.hand_over([3])
        require(bench.holds(1, 0) and bench.holds(3, 0), "a later step changed what one zeroes")


def _save_after_step(device: Device, stall: Stall) -> None:
    with _bench(device) as bench:
        with stall():
            bench.compute(1, MINE)
            bench.rank.save([1])
        require(bench.has_stored(MINE), "a block was sealed before it was computed")


def _model_goes_on(device: Device, stall: Stall) -> Figure:
    with _bench(device) as bench, _stalled(bench.rank.mover.saving[0], stall):
        bench.rank.save([1])
        bench.rank.hand_over([3])
        copied = bench.rank.mover.saving[0].mark()
        wait_until(device.mark().query)
        return Figure("", meets_aim=not copied.query())


def _scrub_after_save(device: Device, stall: Stall) -> None:
    with _bench(device) as bench:
        with _stalled(bench.rank.mover.saving[0], stall):
            bench.rank.save([1])
            bench.rank.hand_over([1])
            bench.compute(1, THEIRS)
        require(bench.has_stored(BEFORE), "a save sealed what the block's next owner wrote")


def _step_after_checkpoint(device: Device, stall: Stall) -> None:
    with _bench(device, PoolKind.CHECKPOINT) as bench:
        with _stalled(bench.rank.mover.saving[0], stall):
            bench.rank.save([1])
            bench.compute(1, MINE)
        require(bench.has_stored(BEFORE), "a save sealed a later state than its own")


def _load_after_scrub(device: Device, stall: Stall) -> None:
    with _bench(device) as bench:
        with stall():
            bench.compute(1, 0)
            bench.queue_load()
        require(bench.rank.wait_for_load(), "a load failed")
        require(bench.holds(1, MINE), "a scrub undid a load")


def _scrub_after_load(device: Device, stall: Stall) -> None:
    with _bench(device) as bench:
        with _stalled(bench.rank.mover.loading, stall):
            bench.queue_load()
            bench.rank.hand_over([1])
        require(bench.holds(1, 0), "a load wrote a block that had gone to another boundary")


TRIALS: dict[str, Callable[[Device, Stall], Figure | None]] = {
    "a step and its save do not make the host wait": _host_goes_on,
    "steps that queue up each zero their own blocks": _scrubs_in_a_row,
    "a save follows the step that computes it": _save_after_step,
    "the model does not wait for a save": _model_goes_on,
    "a block's next owner follows its save": _scrub_after_save,
    "the next step follows a checkpoint's save": _step_after_checkpoint,
    "a load follows its block's scrub": _load_after_scrub,
    "a block's next owner follows its load": _scrub_after_load,
}


@contextlib.contextmanager
def sleep_kernel() -> Iterator[None]:
    """A `Stall` for CUDA. It lasts about 2 s, where a trial's own work takes milliseconds."""
    torch.cuda._sleep(4_000_000_000)  # type: ignore[no-untyped-call]
    yield
