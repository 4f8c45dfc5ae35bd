"""Transfers beside the model's stream: their order, their cost, and what they leave behind."""

import contextlib
import threading
import time
from unittest import mock

import pytest
import torch

from kvseal.doctor.ordering import TRIALS, sleep_kernel
from kvseal.doctor.rank import Rank, wait_until
from kvseal.doctor.result import Failed, Result, judge
from kvseal.state import device
from kvseal.state.acks import Count
from kvseal.state.guard import RankGuard
from kvseal.state.kernels.torch_blocks import Copier
from kvseal.transfer import mover
from kvseal.transfer.slabs import Slabs
from tests.state.rig import NO_GPU

BLOCKS, BYTES = 9, 16


@pytest.mark.parametrize("trial", TRIALS)
def test_on_a_simulated_gpu(gpu, trial):
    assert judge(trial, TRIALS[trial], gpu, gpu.stall) == Result(trial, "ok")


@NO_GPU
@pytest.mark.parametrize("trial", TRIALS)
def test_on_a_real_gpu(trial):
    real = device.at(torch.device("cuda"))
    assert judge(trial, TRIALS[trial], real, sleep_kernel) == Result(trial, "ok")


@pytest.mark.parametrize("trial", [name for name in TRIALS if "follows" in name])
def test_each_order_is_broken_if_no_stream_waits_for_another(gpu, trial):
    with mock.patch.object(gpu, "follow"), pytest.raises(Failed):
        TRIALS[trial](gpu, gpu.stall)


def new_rank(layers=2):
    tensors = [torch.ones(BLOCKS, BYTES, dtype=torch.uint8) for _ in range(layers)]
    rank = Rank(tensors, BLOCKS)
    rank.layers = tensors
    return rank


@pytest.fixture
def rank(gpu):
    with contextlib.closing(new_rank()) as made:
        yield made


@pytest.mark.parametrize("layers", [1, 40])
def test_a_transfer_puts_nothing_on_the_models_stream_and_the_same_on_its_own(gpu, layers):
    rank = new_rank(layers)
    with gpu.watched() as saving:
        rank.save([1, 2, 3])
    assert saving == {"side launches": 2, "side copies": 1, "uploads": 1, "bytes": 24}
    rank.wait_for_saves()
    with gpu.watched() as loading:
        rank.load([4, 5, 6])
        assert rank.wait_for_load()
    assert loading == {"side launches": 2, "side copies": 1, "uploads": 1, "bytes": 24}


def is_clean(gpu):
    return not any(buffer.any() for buffer in gpu.buffers)


def test_no_buffer_on_the_device_or_the_host_keeps_a_block(gpu, rank):
    rank.save([1, 2])
    rank.wait_for_saves()
    assert is_clean(gpu)
    rank.load([3, 4])
    assert rank.wait_for_load()
    wait_until(lambda: is_clean(gpu))


def test_a_loads_rows_are_not_zeroed_before_its_copy(gpu, rank):
    rank.save([1])
    rank.wait_for_saves()
    rank.layers[0][2] = 9
    pause = gpu.pause(*gpu.sides[1:])
    rank.load([2])
    wait_until(lambda: not rank.mover.is_opening)
    assert rank.mover.finish_loads() == {}
    assert not rank.mover._wiper.submit(int).done()
    pause.open()
    assert rank.wait_for_load()
    assert rank.layers[0][2].eq(1).all()


def test_after_a_load_that_failed_half_way_the_model_follows_the_half_that_did_not(gpu, rank):
    rank.store.batch = 1
    rank.save([1])
    rank.wait_for_saves()
    pause = gpu.pause(*gpu.sides[1:])
    rank.load([2, 3])
    assert not rank.wait_for_load()
    gpu.launch(rank.layers[0][2].fill_, 9)
    pause.open()
    assert rank.layers[0][2].eq(9).all()


@pytest.mark.parametrize("copy", ["gather", "scatter"])
def test_a_copy_that_runs_out_of_memory_half_way_is_dropped_and_leaves_nothing(gpu, rank, copy):
    whole = getattr(Copier, copy)

    def half_way(pool, blocks, rows):
        whole(pool, blocks, rows)
        raise torch.OutOfMemoryError

    with mock.patch.object(Copier, copy, half_way):
        rank.save([1])
        rank.wait_for_saves()
        rank.load([2])
        assert not rank.wait_for_load()
    wait_until(lambda: is_clean(gpu))


def test_a_save_for_which_no_memory_can_be_pinned_is_dropped(gpu, rank):
    with mock.patch.object(gpu, "host_buffer", side_effect=RuntimeError("out of memory")):
        rank.save([1])
    rank.wait_for_saves()
    assert rank.stored(1) == []


def test_batches_of_every_size_are_pinned_in_slabs_of_one_size_and_never_overlap(gpu):
    slabs, counts = Slabs(gpu, largest=50), [1, 5, 2, 4, 3, 5, 5, 1]
    rows = [slabs.rows(count, 10).fill_(n) for n, count in enumerate(counts)]
    assert [len(slab) for slab in gpu.buffers] == [128] * 3
    assert [one.unique().tolist() for one in rows] == [[n] for n in range(len(counts))]


def opened_behind_a_stalled_stream(gpu, rank):
    """How many blocks of two loads come to be in host memory at once."""
    rank.store.batch, ended = 1, {}
    for name in "ab":
        rank.save([1, 2, 3, 4], name)
    rank.wait_for_saves()
    rank.layers[0][1:] = 9
    pause = gpu.pause(*gpu.sides[1:])
    with mock.patch.object(rank.store, "load", wraps=rank.store.load) as opened:
        rank.load([1, 2, 3, 4], "a")
        rank.load([5, 6, 7, 8], "b")
        for _ in range(8):
            wait_until(lambda: not rank.mover.is_opening)
            assert rank.mover.finish_loads() == {}
    pause.open()
    wait_until(lambda: ended.update(rank.mover.finish_loads()) or len(ended) == 2)
    assert ended == {"a": True, "b": True}
    assert rank.layers[0].eq(1).all()
    return opened.call_count


@pytest.mark.parametrize(("room", "blocks"), [(3 * 2 * BYTES, 3), (1, 1), (1 << 20, 8)])
def test_loads_wait_for_room_in_host_memory_and_then_all_work(gpu, rank, monkeypatch, room, blocks):
    monkeypatch.setattr(mover, "OPEN_BYTES", room)
    assert opened_behind_a_stalled_stream(gpu, rank) == blocks


def test_a_load_that_fails_gives_all_its_room_back(gpu, rank, monkeypatch):
    monkeypatch.setattr(mover, "OPEN_BYTES", 3 * 2 * BYTES)
    rank.store.batch = 1
    rank.load([1, 2, 3, 4], "never saved")
    assert not rank.wait_for_load()
    wait_until(lambda: rank.mover.finish_loads() or not rank.mover._open_bytes)


def test_a_transfer_of_no_blocks_still_ends(rank):
    rank.save([])
    rank.wait_for_saves()
    assert rank.acks.counts(Count.SAVES) == [1]


STEPS, DEPTH = 20, 2


def sealed(gpu, monkeypatch):
    """How many batches are sealed, of eight a step, while the host stays two steps ahead.

    The backlog has room for four steps' worth. The writer is as quick as the device lets it be.
    """
    monkeypatch.setattr(mover, "BACKLOG_BYTES", 4 * 8 * BYTES)
    rank, pauses = new_rank(layers=1), []
    rank.store.batch, rank.is_stuck = 1, threading.Event()
    rank.guard.rank = rank
    for step in range(STEPS):
        pauses += [gpu.pause(gpu.model)] if gpu else []
        rank.take_step()
        rank.save(range(1, 9), str(step))
        if len(pauses) > DEPTH:
            rank.is_stuck.clear()
            pauses.pop(0).open()
        ended = step + 1 - len(pauses)
        wait_until(lambda n=ended: rank.is_stuck.is_set() or rank.acks.counts(Count.SAVES) >= [n])
    for pause in pauses:
        pause.open()
    rank.wait_for_saves()
    return sum(len(rank.stored(8, str(step))) for step in range(STEPS))


def test_a_stream_two_steps_deep_seals_as_much_as_a_cpu(monkeypatch, request):
    on_a_cpu = sealed(None, monkeypatch)
    assert on_a_cpu == 8 * STEPS
    assert sealed(request.getfixturevalue("gpu"), monkeypatch) >= 0.9 * on_a_cpu


def test_it_seals_far_less_if_a_save_waits_for_later_steps(gpu, monkeypatch):
    def after_every_step(guard, _):
        last = guard.rank.step
        while guard._readback._read < last:
            guard.rank.is_stuck.set()
            time.sleep(0.001)
        return True

    monkeypatch.setattr(RankGuard, "vouches_for", after_every_step)
    assert sealed(gpu, monkeypatch) < 0.5 * 8 * STEPS


def test_on_a_cpu_a_save_that_fails_half_way_leaves_no_copy():
    rank, made, index = new_rank(), [], torch.Tensor.__getitem__

    def the_second_layer_fails(tensor, at):
        if isinstance(at, torch.Tensor) and len(made) == 2:
            raise torch.OutOfMemoryError
        made.extend([result := index(tensor, at)] * isinstance(at, torch.Tensor))
        return result

    made.append(rows := torch.zeros(1, 2 * BYTES, dtype=torch.uint8))
    with (
        mock.patch.object(rank.mover, "_new_rows", return_value=rows),
        mock.patch.object(torch.Tensor, "__getitem__", the_second_layer_fails),
    ):
        rank.save([1])
    rank.mover._wiper.submit(int).result()
    assert [bool(copy.any()) for copy in made] == [False, False]
