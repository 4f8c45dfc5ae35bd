"""The connector's parts, with a real store and real tensors, at moments that a test chooses."""

import itertools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.core.prompt import chain
from kvseal.engines.vllm.offload import mover, planner
from kvseal.engines.vllm.offload.mover import Mover
from kvseal.engines.vllm.offload.planner import Planner
from kvseal.engines.vllm.offload.pool import Pool
from kvseal.engines.vllm.offload.transfer import Transfer
from kvseal.state.acks import Board, Shape
from kvseal.state.guard import RankGuard
from kvseal.state.plan import Lease, StepPlan
from kvseal.state.scrubber import Scrubber
from kvseal.store.entries import Entries
from kvseal.transfer.budget import Budget
from tests.state.rig import DEVICES, LAYOUTS, Clock
from tests.support.processes import eventually
from tests.vllm.pod import mount, salt_of

BLOCKS, SIZE = 6, 8
PROMPT = list(range(3 * SIZE + 1))
LEASE = Lease(owner=1, step=1)


def layers(layout="LBHNC", split=1, dtype=torch.bfloat16, content=16, device="cpu"):
    sizes = {"L": 2, "B": BLOCKS * split, "H": 3, "N": SIZE // split, "C": content}
    raw = torch.randn([sizes[axis] for axis in layout], device=device).to(dtype)
    return list(raw.permute([layout.index(axis) for axis in "LBHNC"]))


def block(tensors, index, split=1):
    rows = slice(index * split, (index + 1) * split)
    return [layer[rows].float().tolist() for layer in tensors]


class Bench:
    def __init__(self, env, store):
        self.env, self.store, self.clock = env, store, Clock()
        self.pod = pod = Pod.from_env(env)
        self.salt = salt_of(env, "acme")
        # A long timeout, so that a stalled store answers late rather than never.
        url = f"{store.url}?timeout=60"
        self.entries = Entries.connect(url, ring=pod.ring, policy=pod.policy, prefix="test")

    def worker(self, layout=b"rank 0"):
        tensors = layers()
        pool = Pool(tensors, BLOCKS, SIZE)
        board = Board.create(Shape(ranks=1, steps=3, findings=1))
        Path(board.path).unlink()
        scrubber = Scrubber(tensors, BLOCKS)
        self.guard = guard = RankGuard(0, board, scrubber, [])
        guard.begin(StepPlan(LEASE.step, grants=dict.fromkeys(range(1, BLOCKS), LEASE.owner)))
        return tensors, Mover(self.entries, self.pod.provenance, pool, layout, guard, self.clock)

    def planner(self, *layouts):
        unlimited = Budget(lambda: None, 1)
        return Planner(self.entries, self.pod, SIZE, layouts or [b"rank 0"], unlimited, self.clock)

    def transfer(self, *blocks):
        prompts = chain(self.pod.ring(), PROMPT, SIZE)[: len(blocks)]
        return Transfer("request", self.salt, LEASE, prompts, list(blocks))

    def wait_for(self, count):
        self.store.wait_for(count, self.env, "acme")

    def stall(self):
        os.kill(self.store.process.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.store.process.pid, signal.SIGCONT)


@pytest.fixture
def bench(store, tmp_path, monkeypatch):
    monkeypatch.setattr(mover, "BATCH_BYTES", 1)
    bench = Bench(mount(tmp_path), store)
    yield bench
    bench.resume()
    bench.entries.close()


def loadable(planner, name="request"):
    return eventually(lambda: (n := planner.loadable(name, 0, len(PROMPT))) is not None and [n])[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_is_copied_whole_and_no_other_is_touched(layout, device):
    kinds = [(torch.bfloat16, 16), (torch.float8_e4m3fn, 13)]
    for split, (dtype, content) in itertools.product([1, 2], kinds):
        source, target = (layers(layout, split, dtype, content, device) for _ in range(2))
        expected = [block(target, index, split) for index in range(BLOCKS)]
        expected[1], expected[5] = block(source, 4, split), block(source, 2, split)
        rows = Pool(source, BLOCKS, SIZE).read([4, 2])()
        Pool(target, BLOCKS, SIZE).write([1, 5], rows)()
        assert not rows.any()
        assert [block(target, index, split) for index in range(BLOCKS)] == expected


def test_a_row_keeps_its_format():
    tensors = torch.arange(16, dtype=torch.uint8).view(2, 2, 1, 2, 2)
    pool = Pool(tensors, blocks=2, block_size=2)
    assert pool.read([1])().tolist() == [[4, 5, 6, 7, 12, 13, 14, 15]]
    assert pool.shape == "[(torch.uint8, 1, 2, 2, 3, 2, 1), (torch.uint8, 1, 2, 2, 3, 2, 1)]"


def test_layouts_that_order_a_block_differently_do_not_share_entries():
    assert Pool(layers("LBHNC"), BLOCKS, SIZE).shape != Pool(layers("LBNHC"), BLOCKS, SIZE).shape


@pytest.mark.parametrize("shape", [(2, BLOCKS, SIZE, 3, 16), (BLOCKS + 1, 3, SIZE, 16), (99,)])
def test_a_layout_that_is_not_known_is_refused(shape):
    with pytest.raises(ConfigError, match="does not know the KV layout"):
        Pool([torch.zeros(shape)], BLOCKS, SIZE)


def test_a_late_save_does_not_seal_what_the_blocks_next_owner_wrote(bench):
    tensors, saver = bench.worker()
    mine = [block(tensors, index) for index in (1, 2, 3)]
    bench.stall()
    saver.save(bench.transfer(1, 2, 3))
    for layer in tensors:
        layer.fill_(7)
    bench.resume()
    bench.wait_for(3)

    tensors, loader = bench.worker()
    loader.start_load(bench.transfer(5, 4, 3))
    assert eventually(loader.finish_loads) == {"request": True}
    assert [block(tensors, index) for index in (5, 4, 3)] == mine


def test_a_load_that_ends_after_its_block_has_changed_hands_writes_nothing(bench):
    bench.worker()[1].save(bench.transfer(1))
    bench.wait_for(1)
    tensors, loader = bench.worker()
    loader.start_load(bench.transfer(2))
    bench.guard.begin(StepPlan(2, scrub=[2], grants={2: LEASE.owner + 1}))
    assert eventually(loader.finish_loads) == {"request": False}
    assert not any(layer[2].any() for layer in tensors)


def test_a_save_of_a_block_that_has_changed_hands_is_dropped_even_if_it_came_back(bench):
    _, saver = bench.worker()
    bench.guard.begin(StepPlan(2, scrub=[1], grants={1: LEASE.owner}))
    saver.save(bench.transfer(1))
    saver._writer.submit(int).result()
    assert bench.store.keys(bench.env, "acme") == set()


def test_every_staging_buffer_is_zero_once_its_transfer_has_ended(bench, monkeypatch):
    staged, staging, get_many = [], Pool.staging, bench.entries.get_many

    def keep(*buffers):
        staged.extend(buffers)
        return buffers

    monkeypatch.setattr(Pool, "staging", lambda *args: keep(staging(*args))[0])
    monkeypatch.setattr(bench.entries, "get_many", lambda *args: keep(*get_many(*args)))
    _, worker = bench.worker()
    worker.save(bench.transfer(1))
    bench.wait_for(1)
    worker.start_load(bench.transfer(2))
    assert eventually(worker.finish_loads) == {"request": True}
    worker.start_load(bench.transfer(3))
    eventually(lambda: len(staged) == 5)
    worker.close()
    eventually(lambda: not any(np.asarray(buffer).any() for buffer in staged))


def test_the_write_budget_keeps_to_its_rate_and_lets_a_larger_block_through_in_time():
    clock = Clock()
    for block_bytes, blocks in {10: 1000, 1000: 10}.items():
        budget, granted = Budget(lambda: 100, block_bytes, clock), 0
        for _ in range(1000):
            clock.now += 0.1
            granted += budget.take(5)
        assert granted == pytest.approx(blocks, rel=0.1)


def test_a_stalled_load_fails_once_and_never_writes_afterwards(bench):
    bench.worker()[1].save(bench.transfer(1))
    bench.wait_for(1)
    tensors, loader = bench.worker()
    before = block(tensors, 2)
    bench.stall()
    loader.start_load(bench.transfer(2))
    assert loader.finish_loads() == {}
    bench.clock.now += mover.STALL_SECONDS
    assert loader.finish_loads() == {"request": False}
    bench.resume()
    loader._readers.shutdown()
    assert loader.finish_loads() == {}
    assert block(tensors, 2) == before


def test_a_load_with_a_block_missing_fails(bench):
    _, worker = bench.worker()
    worker.save(bench.transfer(1))
    bench.wait_for(1)
    worker.start_load(bench.transfer(1, 2))
    assert eventually(worker.finish_loads) == {"request": False}


def test_saves_past_the_backlog_are_dropped_until_it_clears(bench, monkeypatch):
    tensors, saver = bench.worker()
    monkeypatch.setattr(mover, "BACKLOG_BYTES", 2 * Pool(tensors, BLOCKS, SIZE).block_bytes)
    bench.stall()
    saver.save(bench.transfer(1, 2, 3))
    bench.resume()
    saver._writer.submit(int).result()
    assert len(bench.store.keys(bench.env, "acme")) == 2
    saver.save(bench.transfer(1, 2, 3).batches(2)[1])
    bench.wait_for(3)


def test_a_block_is_loadable_only_when_every_rank_has_saved_it(bench):
    bench.worker(b"rank 0")[1].save(bench.transfer(1, 2, 3))
    bench.worker(b"rank 1")[1].save(bench.transfer(1, 2))
    bench.wait_for(5)
    plan = bench.planner(b"rank 0", b"rank 1")
    plan.begin("request", bench.salt, PROMPT)
    assert loadable(plan) == 2 * SIZE


def test_a_block_is_saved_once_it_is_whole_and_only_once(bench):
    plan = bench.planner()
    plan.begin("request", bench.salt, PROMPT)
    assert loadable(plan) == 0
    steps = [SIZE - 1, 2 * SIZE + 1, 2 * SIZE + 2, 3 * SIZE + 1, 4 * SIZE]
    saves = [plan.save("request", LEASE, computed, [5, 3, 1, 2]) for computed in steps]
    assert [save and save.blocks for save in saves] == [None, [5, 3], None, [1], None]


def test_a_stalled_store_holds_one_request_briefly_and_the_next_not_at_all(bench):
    bench.worker()[1].save(bench.transfer(1))
    bench.wait_for(1)
    plan = bench.planner()
    bench.stall()
    plan.begin("first", bench.salt, PROMPT)
    assert plan.loadable("first", 0, len(PROMPT)) is None
    bench.clock.now += planner.LOOKUP_SECONDS
    assert plan.loadable("first", 0, len(PROMPT)) == 0
    plan.begin("second", bench.salt, PROMPT)
    assert plan.loadable("second", 0, len(PROMPT)) == 0

    bench.resume()
    bench.clock.now += planner.REST_SECONDS
    plan.begin("third", bench.salt, PROMPT)
    assert loadable(plan, "third") == SIZE
