"""One rank, on each device: what it zeroes, what it finds, and what it tells the scheduler."""

import random

import numpy as np
import pytest
import torch

from kvseal.core.errors import KvsealError
from kvseal.state import acks as board
from kvseal.state import tables
from kvseal.state.acks import Count
from kvseal.state.guard import RankGuard, Table
from kvseal.state.owners import Owners
from kvseal.state.plan import Finding, StepPlan
from kvseal.state.rows import GRAIN, BatchRows
from kvseal.state.scrubber import Scrubber
from kvseal.state.tables import DeviceCheck, HostCheck
from tests.state import rig

ACME, ZEPHYR = 1, 2
FIRST = StepPlan(
    1,
    grants={1: ACME, 2: ACME, 3: ZEPHYR, 4: ZEPHYR},
    joined={"a": (10, ACME), "z": (20, ZEPHYR)},
    spans={"a": (0, 2), "z": (0, 2)},
)


class Rank:
    def __init__(self, device):
        self.kv, self.board = torch.ones(6, 8, device=device), rig.board()
        self.table = torch.tensor([[1, 2, 0], [3, 4, 0]], dtype=torch.int32, device=device)
        self.lengths, self.clock = np.array([2, 2], dtype=np.int32), rig.Clock()
        self.scrubber = Scrubber([self.kv], 6)
        self.tables = [Table(self.table, self.lengths)]
        self.guard = RankGuard(0, self.board, self.scrubber, self.tables, self.clock)

    def start(self, plan):
        self.guard.begin(plan)
        self.guard.check({"a": 0, "z": 1}, self.tables)

    def step(self, plan):
        self.start(plan)
        return self.board.collect(plan.step)


@pytest.fixture(params=rig.DEVICES)
def rank(request):
    rank = Rank(request.param)
    assert rank.step(FIRST) == []
    return rank


def test_a_stale_id_is_taken_out_of_the_table_and_reported(rank):
    rank.table[1, 0] = 2
    assert rank.guard.vouches_for(1)
    assert rank.step(StepPlan(2)) == [Finding(ticket=20, table=0, column=0, block=2, owner=ACME)]
    assert rank.table.tolist() == [[1, 2, 0], [0, 4, 0]]
    assert not rank.guard.vouches_for(2)


def test_an_id_becomes_stale_when_its_block_changes_hands(rank):
    found = rank.step(StepPlan(2, scrub=[2], grants={2: ZEPHYR}))
    assert found == [Finding(ticket=10, table=0, column=1, block=2, owner=ZEPHYR)]
    assert rank.kv.any(1).tolist() == [True, True, False, True, True, True]


def test_it_is_stale_too_if_the_new_owners_row_gets_the_block_in_that_step(rank):
    rank.table[1, 2], rank.lengths[1] = 2, 3
    found = rank.step(StepPlan(2, scrub=[2], grants={2: ZEPHYR}, spans={"z": (0, 3)}))
    assert found == [Finding(ticket=10, table=0, column=1, block=2, owner=ZEPHYR)]
    assert rank.table.tolist() == [[1, 0, 0], [3, 4, 2]]


def test_it_is_found_even_if_the_new_owners_row_has_a_fault_of_its_own(rank):
    rank.table[1, 0], rank.table[1, 2], rank.lengths[1] = 1, 2, 3
    found = rank.step(StepPlan(2, scrub=[2], grants={2: ZEPHYR}, spans={"z": (0, 3)}))
    assert {finding.ticket for finding in found} == {10, 20}


def test_a_request_that_takes_over_a_row_gets_none_of_the_blocks_in_it(rank):
    rank.table[1, 2], rank.lengths[1] = 5, 3
    found = rank.step(
        StepPlan(2, grants={5: 9}, left=["z"], joined={"z": (30, 9)}, spans={"z": (0, 3)})
    )
    assert [finding.ticket for finding in found] == [30]
    assert rank.table[1].tolist() == [0, 0, 5]


def test_litter_past_a_rows_end_is_taken_out_and_is_no_finding(rank):
    rank.table[0, 2] = 3
    assert rank.step(StepPlan(2)) == []
    assert rank.table[0, 2] == 0


def test_a_block_that_never_reached_the_table_is_a_finding(rank):
    rank.lengths[0] = 3
    assert rank.step(StepPlan(2, grants={5: ACME}, spans={"a": (0, 3)})) == [
        Finding(10, 0, 2, 0, 0)
    ]


def test_a_row_that_the_rank_takes_to_be_shorter_than_it_is_is_a_finding(rank):
    rank.lengths[1] = 1
    assert [finding.ticket for finding in rank.step(StepPlan(2))] == [20]


def test_a_stale_id_far_down_a_row_that_has_grown_long_is_found(rank):
    rank.table = torch.ones(2, 200, dtype=torch.int32, device=rank.table.device)
    rank.table[1], rank.table[0, 149], rank.lengths[0] = 3, 4, 150
    rank.tables = [Table(rank.table, rank.lengths)]
    assert rank.step(StepPlan(2, spans={"a": (0, 150)})) == [Finding(10, 0, 149, 4, ZEPHYR)]


def test_a_row_that_grows_a_block_at_a_time_is_checked_to_its_end(rank):
    rank.table = torch.ones(2, 2 * GRAIN, dtype=torch.int32, device=rank.table.device)
    rank.table[1], rank.table[0, GRAIN:], rank.lengths[0] = 3, 4, 2 * GRAIN
    rank.tables = [Table(rank.table, rank.lengths)]
    found = [rank.step(StepPlan(stop, spans={"a": (0, stop)})) for stop in range(2, GRAIN + 2)]
    assert found == [[]] * (GRAIN - 1) + [[Finding(10, 0, GRAIN, 4, ZEPHYR)]]


def test_a_request_that_the_ledger_does_not_know_gets_no_block(rank):
    rank.step(StepPlan(2, left=["z"]))
    assert rank.table[1].tolist() == [0, 0, 0]


def test_a_model_with_no_kv_pool_has_no_table_and_its_steps_are_answered():
    guard = RankGuard(0, answers := rig.board(), Scrubber([], 1), [])
    guard.begin(StepPlan(1, joined={"a": (10, ACME)}, spans={"a": ()}))
    guard.check({"a": 0}, [])
    assert answers.collect(1) == []


def test_the_audit_samples_a_block_a_second_and_counts_one_that_is_not_zero(rank):
    for step in (2, 3):
        rank.step(StepPlan(step, scrub=[5]))
    rank.clock.now += 1
    rank.scrubber._zero = lambda blocks: None
    rank.step(StepPlan(4, scrub=[0]))
    assert rank.board.counts(Count.AUDITS) == rank.board.counts(Count.FAILED_AUDITS) == [1]


def test_a_witness_counts_only_if_it_held_data_before_it_was_zeroed(rank):
    for step in (2, 3):
        rank.step(StepPlan(step, scrub=[5], witness=[5]))
        assert rank.board.counts(Count.WITNESSED) == [1]


def test_a_rank_that_does_not_answer_is_not_taken_to_have_found_nothing(monkeypatch):
    monkeypatch.setattr(board, "PATIENCE_SECONDS", 0)
    (both := rig.board(ranks=2)).post(0, 1, [])
    with pytest.raises(KvsealError, match="rank 1 did not confirm"):
        both.collect(1)


@rig.NO_GPU
def test_on_a_gpu_a_step_is_ordered_on_the_stream_and_the_host_does_not_wait():
    rank = Rank("cuda")
    rank.step(FIRST)
    rank.step(StepPlan(2, scrub=[5], witness=[5]))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(4_000_000_000)
        rank.kv.fill_(7)
        rank.start(StepPlan(3, scrub=[5], witness=[5], grants={5: ACME}))
        seen = rank.kv[5].clone()
        assert not stream.query()
    assert rank.board.collect(3) == []
    stream.synchronize()
    assert not seen.any()


@pytest.mark.parametrize("device", rig.DEVICES)
def test_the_hosts_short_cut_agrees_with_looking_every_entry_up(device, monkeypatch):
    monkeypatch.setattr(tables, "SHORT", 10)  # so that there are rows of both kinds
    chance, owners, seats = random.Random(0), Owners(12), BatchRows(tables=1, rows=4)
    host, whole = HostCheck(owners), DeviceCheck(owners, torch.device(device))
    table, running, found_any = torch.zeros(4, 40, dtype=torch.int32), {}, 0
    entries, stopped = table.numpy(), []
    for step in range(1, 3000):
        plan = StepPlan(step, left=stopped)
        row = chance.randrange(4)
        name, owner, stop = running.get(row) or (str(step), chance.randint(1, 2), 0)
        if not stop:
            plan.joined[name] = step, owner
        # It mostly grows by a block of its own, and now and then something goes wrong.
        own = [block for block in range(12) if owners.of(block) == owner] or [0]
        if stop < 40:
            grown = min(stop + chance.choice([1, 1, 1, 2, 20]), 40)
            entries[row, stop:grown] = chance.choices(own, k=grown - stop)
            running[row], plan.spans[name] = (name, owner, grown), (chance.randint(0, 1), grown)
        if chance.random() < 0.1:
            entries[row, chance.choice([stop % 40, chance.randrange(40)])] = chance.randint(-1, 13)
        if chance.random() < 0.05:
            plan.grants[chance.randint(1, 11)] = chance.randint(0, 2)
            for check in (host, whole):
                check.changed_hands(owners.follow(plan))

        seats.follow(plan)
        (rows,) = seats.rows({name: row for row, (name, _, _) in running.items()})
        copy = table.to(device, copy=True)
        wanted, found = list(whole.confine(copy, rows)()), host.confine(table, rows)
        assert sorted(found() if found else []) == wanted
        assert table[: rows.height].tolist() == copy[: rows.height].tolist()
        stopped = [running.pop(row)[0] for row in {row for row, _, _ in wanted}]
        found_any += bool(wanted)
    assert 100 < found_any < 1500
