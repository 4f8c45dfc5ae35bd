"""The planner and the mover, with a real store and real tensors, at moments that a test chooses."""

import os
import signal
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from kvseal.core.pod import Pod
from kvseal.core.policy import Policy
from kvseal.core.prompt import chain
from kvseal.state.guard import RankGuard
from kvseal.state.plan import Lease
from kvseal.state.pools import Pool, PoolKind
from kvseal.state.salts import Holder
from kvseal.state.snapshot import PolicySnapshot
from kvseal.state.supervisor import Supervisor
from kvseal.store.entries import Entries
from kvseal.transfer import mover, planner
from kvseal.transfer.budget import Budget
from kvseal.transfer.layout import Layout
from kvseal.transfer.mover import Mover
from kvseal.transfer.plan import Transfer
from kvseal.transfer.planner import Planner
from kvseal.transfer.store import BlockFormat, BlockStore
from tests.conformance.fixtures import store  # noqa: F401
from tests.state import rig
from tests.state.rig import Clock, plan
from tests.state.test_layout import BLOCKS, SIZE, block, layers
from tests.support.processes import eventually
from tests.vllm.mounts import BUCKET, mount, salt_of

pytestmark = pytest.mark.engine

PROMPT = list(range(3 * SIZE + 1))
LEASE = Lease(owner=1, step=1)
PREFIX = rig.spec(BLOCKS, SIZE)
HYBRID = [
    PREFIX,
    rig.spec(BLOCKS, SIZE, PoolKind.WINDOW, "window", window=SIZE),
    rig.spec(BLOCKS, SIZE, PoolKind.CHECKPOINT, "state"),
]


class Bench:
    def __init__(self, env, store):  # noqa: F811
        self.env, self.store, self.clock = env, store, Clock()
        self.pod = pod = Pod.from_env(env)
        self.salt = salt_of(env, "acme")
        # A long timeout, so that a stalled store answers late rather than never.
        url = f"{store.url}?timeout=60"
        self.entries = Entries.connect(url, ring=pod.ring, policy=pod.policy, prefix="test")
        self.specs = [PREFIX]

    def formats(self, rank):
        size = Layout(layers(), BLOCKS).block_bytes
        return [BlockFormat.of(size, rank, spec.name) for spec in self.specs]

    def worker(self, rank=0):
        """Its first pool's tensors, and its mover."""
        self.pools = [Pool(spec, layers()) for spec in self.specs]
        self.guard = guard = RankGuard(rig.file_acks().sender(0), self.pools)
        for spec in self.specs:
            grants = dict.fromkeys(range(1, BLOCKS), LEASE.owner)
            guard.begin(plan(LEASE.step, grants=grants, space=spec.space.name))
        stores = [BlockStore(self.entries, self.pod.provenance, one) for one in self.formats(rank)]
        layouts = [Layout(pool.layers, BLOCKS) for pool in self.pools]
        return self.pools[0].layers, Mover(guard, layouts, stores, self.clock)

    def planner(self, ranks=(0,), **more):
        hooks = SimpleNamespace(unindex=print)
        self.supervisor = Supervisor(hooks, self.specs, rig.file_acks(), revision="", hit_tokens=1)
        self.supervisor.follow(PolicySnapshot(self.pod.policy(), self.pod.ring(), BUCKET))
        formats = [[None] if rank is None else self.formats(rank) for rank in ranks]
        budget = Budget(self.supervisor.ledger, 1)
        return Planner(self.supervisor, self.entries, self.pod, formats, budget, self.clock, **more)

    def ticket(self, name="request"):
        return self.supervisor.admit(name, Holder(self.salt, self.pod.ring().identity), None)

    def transfer(self, *blocks, name="request"):
        prompts = chain(self.pod.ring(), PROMPT, SIZE)[: len(blocks)]
        return [Transfer(name, self.salt, LEASE, 0, prompts, list(blocks))]

    def wait_for(self, count):
        self.store.wait_for(count, self.env, "acme")

    def stall(self):
        os.kill(self.store.process.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.store.process.pid, signal.SIGCONT)


@pytest.fixture
def bench(store, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("kvseal.transfer.store.BATCH_BYTES", 1)
    bench = Bench(mount(tmp_path), store)
    yield bench
    bench.resume()
    bench.entries.close()


def loadable(planner, name="request"):
    return eventually(lambda: (n := planner.loadable(name, 0, len(PROMPT))) is not None and [n])[0]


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
    loader.start_loads(bench.transfer(5, 4, 3))
    assert eventually(loader.finish_loads) == {"request": True}
    assert [block(tensors, index) for index in (5, 4, 3)] == mine


def test_a_load_that_ends_after_its_block_has_changed_hands_writes_nothing(bench):
    bench.worker()[1].save(bench.transfer(1))
    bench.wait_for(1)
    tensors, loader = bench.worker()
    loader.start_loads(bench.transfer(2))
    bench.guard.begin(plan(2, scrub=[2], grants={2: LEASE.owner + 1}))
    assert eventually(loader.finish_loads) == {"request": False}
    assert not any(layer[2].any() for layer in tensors)


def test_a_save_of_a_block_that_has_changed_hands_is_dropped_even_if_it_came_back(bench):
    _, saver = bench.worker()
    bench.guard.begin(plan(2, scrub=[1], grants={1: LEASE.owner}))
    saver.save(bench.transfer(1))
    saver._writer.submit(int).result()
    assert bench.store.keys(bench.env, "acme") == set()


def test_every_staging_buffer_is_zero_once_its_transfer_has_ended(bench, monkeypatch):
    staged, staging, get_run = [], Mover._new_rows, bench.entries.get_run

    def keep(*buffers):
        staged.extend(buffers)
        return buffers

    monkeypatch.setattr(Mover, "_new_rows", lambda *args: keep(staging(*args))[0])
    monkeypatch.setattr(bench.entries, "get_run", lambda *args: keep(*get_run(*args)))
    _, worker = bench.worker()
    worker.save(bench.transfer(1))
    bench.wait_for(1)
    worker.start_loads(bench.transfer(2))
    assert eventually(worker.finish_loads) == {"request": True}
    worker.start_loads(bench.transfer(3))
    eventually(lambda: len(staged) == 5)
    worker.close()
    eventually(lambda: not any(np.asarray(buffer).any() for buffer in staged))


def test_a_stalled_load_fails_once_and_never_writes_afterwards(bench):
    bench.worker()[1].save(bench.transfer(1))
    bench.wait_for(1)
    tensors, loader = bench.worker()
    before = block(tensors, 2)
    bench.stall()
    loader.start_loads(bench.transfer(2))
    assert loader.finish_loads() == {}
    bench.clock.now += mover.STALL_SECONDS
    assert loader.finish_loads() == {"request": False}
    bench.resume()
    loader._readers.shutdown()
    assert loader.finish_loads() == {}
    assert block(tensors, 2) == before


@pytest.fixture
def cramped(bench, monkeypatch):
    """A mover with room for one block, and three in the store."""
    monkeypatch.setattr(mover, "OPEN_BYTES", 1)
    bench.worker()[1].save(bench.transfer(1, 2, 3))
    bench.wait_for(3)
    return bench.worker()[1]


def test_a_load_that_waits_for_room_through_slow_steps_still_works(bench, cramped):
    cramped.start_loads(bench.transfer(1, 2, 3) + bench.transfer(4, 5, name="second"))
    ended, steps = {}, 0
    while len(ended) < 2:
        cramped._wiper.submit(int).result()
        eventually(lambda: not cramped.is_opening)
        bench.clock.now += 2 * mover.STALL_SECONDS
        ended |= cramped.finish_loads()
        steps += 1
    assert ended == {"request": True, "second": True}
    assert steps <= 5


def test_loads_that_wait_for_room_behind_a_stalled_store_fail_with_the_first(bench, cramped):
    bench.stall()
    cramped.start_loads(bench.transfer(1) + bench.transfer(2, name="second"))
    bench.clock.now += mover.STALL_SECONDS
    assert cramped.finish_loads() == {"request": False, "second": False}


def test_a_load_with_a_block_missing_fails(bench):
    _, worker = bench.worker()
    worker.save(bench.transfer(1))
    bench.wait_for(1)
    worker.start_loads(bench.transfer(1, 2))
    assert eventually(worker.finish_loads) == {"request": False}


def test_saves_past_the_backlog_are_dropped_until_it_clears(bench, monkeypatch):
    tensors, saver = bench.worker()
    monkeypatch.setattr(mover, "BACKLOG_BYTES", 2 * Layout(tensors, BLOCKS).block_bytes)
    bench.stall()
    saver.save(bench.transfer(1, 2, 3))
    bench.resume()
    saver._writer.submit(int).result()
    assert len(bench.store.keys(bench.env, "acme")) == 2
    saver.save(bench.transfer(1, 2, 3)[0].batches(2)[1:])
    bench.wait_for(3)


def test_a_block_is_loadable_only_when_every_rank_has_saved_it(bench):
    bench.worker(0)[1].save(bench.transfer(1, 2, 3))
    bench.worker(1)[1].save(bench.transfer(1, 2))
    bench.wait_for(5)
    planning = bench.planner(ranks=(0, 1))
    planning.begin(bench.ticket(), PROMPT)
    assert loadable(planning) == 2 * SIZE


def test_ranks_with_one_format_share_an_entry_and_a_rank_with_no_layers_needs_none(bench):
    bench.worker()[1].save(bench.transfer(1, 2, 3))
    bench.wait_for(3)
    planning = bench.planner(ranks=(0, 0, None))
    bench.entries.count_present = asked = mock.Mock(wraps=bench.entries.count_present)
    planning.begin(bench.ticket(), PROMPT)
    assert (loadable(planning), len(asked.call_args.args[0])) == (3 * SIZE, 3)


def test_with_a_draft_head_a_block_is_a_hit_only_if_the_tokens_after_it_are_the_same(bench):
    (_, saver), planning = bench.worker(), bench.planner(lookahead=2)
    planning.begin(bench.ticket(), PROMPT)
    assert loadable(planning) == 0
    saver.save(saves := planning.save("request", [[1, 2, 3, 4]], len(PROMPT)))
    assert [save.blocks for save in saves] == [[1, 2]]  # only one token follows the third
    bench.wait_for(2)
    for name, changed, hit in [("near", 2 * SIZE + 1, SIZE), ("far", 2 * SIZE + 2, 2 * SIZE)]:
        planning.begin(bench.ticket(name), [*PROMPT[:changed], 999, *PROMPT[changed + 1 :]])
        assert loadable(planning, name) == hit
    planning = bench.planner()
    planning.begin(bench.ticket(), PROMPT)
    assert loadable(planning) == 0


def test_a_state_from_amid_a_step_is_saved_only_if_it_is_a_checkpoint(bench):
    bench.specs = HYBRID[2:]
    planning = bench.planner()
    planning.begin(bench.ticket(), PROMPT)
    assert loadable(planning) == 0
    [save] = planning.save("request", [[5, 0, 3, 2]], len(PROMPT), checkpoints={3})
    assert save.blocks == [3]


def test_a_block_is_saved_once_it_is_whole_and_only_once(bench):
    planning = bench.planner()
    planning.begin(bench.ticket(), PROMPT)
    assert loadable(planning) == 0
    steps = [SIZE - 1, 2 * SIZE + 1, 2 * SIZE + 2, 3 * SIZE + 1, 4 * SIZE]
    saves = [planning.save("request", [[5, 3, 1, 2]], computed) for computed in steps]
    assert [[one.blocks for one in save] for save in saves] == [[], [[5, 3]], [], [[1]], []]


def test_a_stalled_store_holds_one_request_briefly_and_the_next_not_at_all(bench):
    bench.worker()[1].save(bench.transfer(1))
    bench.wait_for(1)
    planning = bench.planner()
    bench.stall()
    planning.begin(bench.ticket("first"), PROMPT)
    assert planning.loadable("first", 0, len(PROMPT)) is None
    bench.clock.now += planner.LOOKUP_SECONDS
    assert planning.loadable("first", 0, len(PROMPT)) == 0
    planning.begin(bench.ticket("second"), PROMPT)
    assert planning.loadable("second", 0, len(PROMPT)) == 0

    bench.resume()
    bench.clock.now += planner.REST_SECONDS
    planning.begin(bench.ticket("third"), PROMPT)
    assert loadable(planning, "third") == SIZE


def test_a_prompt_that_the_engine_holds_whole_does_not_wait_and_is_saved_later(bench):
    planning = bench.planner()
    bench.stall()
    planning.begin(bench.ticket(), PROMPT)
    assert planning.loadable("request", 2 * SIZE, len(PROMPT)) is None
    assert planning.loadable("request", 3 * SIZE, len(PROMPT)) == 0
    assert not planning.has_unsaved("request", len(PROMPT))
    bench.resume()
    eventually(lambda: planning.has_unsaved("request", len(PROMPT) + 1))
    assert planning.save("request", [[1, 2, 3, 4]], len(PROMPT) + 1)[0].blocks == [1, 2, 3]


def test_a_pre_empted_request_whose_load_fails_saves_its_blocks_again(bench):
    planning = bench.planner()
    planning.begin(bench.ticket(), PROMPT)
    assert loadable(planning) == 0
    assert planning.save("request", [[1, 2, 3]], len(PROMPT))
    planning.load("request", [[5, 4, 3]], SIZE, planning.loadable("request", SIZE, len(PROMPT)))
    planning.load_failed("request")
    assert planning.has_unsaved("request", len(PROMPT))
    assert planning.save("request", [[5, 4, 3]], len(PROMPT))[0].blocks == [4, 3]


def test_blocks_of_a_short_window_that_no_hit_could_need_are_neither_sought_nor_saved(bench):
    bench.specs = [PREFIX, rig.spec(BLOCKS, 1, PoolKind.WINDOW, "window", window=2)]
    planning = bench.planner()
    with mock.patch.object(
        bench.entries, "which_present", wraps=bench.entries.which_present
    ) as spy:
        planning.begin(bench.ticket(), PROMPT)
        assert loadable(planning) == 0
    _, window = planning.save("request", [[1, 2, 3], range(1, len(PROMPT) + 1)], len(PROMPT))
    assert window.blocks == [
        end - back for end in range(SIZE, len(PROMPT), SIZE) for back in (1, 0)
    ]
    assert len(spy.call_args.args[0]) == 6


def test_the_budget_takes_a_step_of_several_pools_whole_or_not_at_all(bench):
    bench.specs = HYBRID
    planning = bench.planner()
    bench.supervisor.follow(PolicySnapshot(Policy(max_write_rate=1), bench.pod.ring(), BUCKET))
    planning.begin(bench.ticket(), PROMPT)
    assert loadable(planning) == 0
    steps = [planning.save("request", [[1, 2, 3]] * 3, blocks * SIZE) for blocks in (2, 3)]
    assert [[save.blocks for save in step] for step in steps] == [[[1, 2], [1, 2], [2]], []]


def hybrid_saved(bench, steps, window=(1, 2, 3)):
    """Saves the prompt from a model with all three kinds of pool, in steps of so many tokens."""
    bench.specs = HYBRID
    (_, saver), planning = bench.worker(), bench.planner()
    planning.begin(bench.ticket(), PROMPT)
    assert loadable(planning) == 0
    saves = [
        save
        for computed in steps
        if planning.has_unsaved("request", computed)
        for save in planning.save("request", [[1, 2, 3], window, [1, 2, 3]], computed)
    ]
    saver.save(saves)
    bench.wait_for(sum(len(save.blocks) for save in saves))
    return bench.pools


def test_a_hit_loads_every_block_of_a_prefix_the_last_of_a_window_and_one_checkpoint(bench):
    saved = hybrid_saved(bench, [SIZE, 3 * SIZE])
    (_, loader), planning = bench.worker(), bench.planner()
    planning.begin(bench.ticket(), PROMPT)
    assert loadable(planning) == 3 * SIZE
    loads = planning.load("request", [[5, 4, 2], [0, 0, 1], [0, 0, 4]], 0, 3 * SIZE)
    assert [load.blocks for load in loads] == [[5, 4, 2], [1], [4]]
    loader.start_loads(loads)
    assert eventually(loader.finish_loads) == {"request": True}
    for before, after, load in zip(saved, bench.pools, loads, strict=True):
        assert block(after.layers, load.blocks[-1]) == block(before.layers, 3)


@pytest.mark.parametrize(
    ("steps", "window", "hit"),
    [
        ([SIZE, 3 * SIZE + 1], (1, 2, 3), SIZE),
        ([2 * SIZE + 1, 3 * SIZE + 1], (1, 2, 3), 0),
        ([SIZE, 2 * SIZE, 3 * SIZE], (0, 2, 0), 2 * SIZE),
    ],
    ids=["one checkpoint", "no step ends with a block", "a window with gaps"],
)
def test_a_hit_ends_where_every_pool_has_what_it_needs(bench, steps, window, hit):
    hybrid_saved(bench, steps, window)
    planning = bench.planner()
    planning.begin(bench.ticket(), PROMPT)
    assert loadable(planning) == hit


def test_a_load_fails_whole_if_one_pools_block_has_changed_hands(bench):
    hybrid_saved(bench, [3 * SIZE])
    (_, loader), planning = bench.worker(), bench.planner()
    planning.begin(bench.ticket(), PROMPT)
    loader.start_loads(planning.load("request", [[1, 2, 3]] * 3, 0, loadable(planning)))
    bench.guard.begin(plan(2, scrub=[3], space="state"))
    assert eventually(loader.finish_loads) == {"request": False}
    assert not any(layer[3].any() for layer in bench.pools[2].layers)
