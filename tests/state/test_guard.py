"""One rank, on each device: what it zeroes, what it finds, and what it tells the scheduler."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from kvseal.core.errors import ConfigError, KvsealError
from kvseal.state import device, file_acks, tables
from kvseal.state.acks import Count
from kvseal.state.guard import RankGuard
from kvseal.state.kernels.torch_checks import SOUND, BlockTable, Checks, unpack
from kvseal.state.owners import Owners
from kvseal.state.plan import Finding, StepPlan
from kvseal.state.pools import Pool
from kvseal.state.rank_requests import GRAIN, RankRequests
from kvseal.state.rows import BatchRows
from kvseal.state.table_guard import TableGuard
from kvseal.state.tables import HostCheck, Table
from tests.state import rig
from tests.state.rig import plan

ACME, ZEPHYR = 1, 2
FIRST = plan(
    1,
    grants={1: ACME, 2: ACME, 3: ZEPHYR, 4: ZEPHYR},
    joined={"a": (10, ACME), "z": (20, ZEPHYR)},
    spans={"a": (0, 2), "z": (0, 2)},
)


class Rank:
    def __init__(self, place):
        self.kv, self.acks = torch.ones(6, 8, device=place), rig.file_acks()
        self.table = torch.tensor([[1, 2, 0], [3, 4, 0]], dtype=torch.int32, device=place)
        self.lengths, self.clock = np.array([2, 2], dtype=np.int32), rig.Clock()
        self.tables = [Table(self.table, self.lengths)]
        self.guard = TableGuard(
            self.acks.sender(0), [Pool(rig.spec(6), [self.kv])], self.tables, self.clock
        )
        self.scrubber = self.guard.scrubbers["kv"]

    def start(self, step):
        self.guard.begin(step)
        self.guard.check({"a": 0, "z": 1}, self.tables)

    def step(self, step):
        self.start(step)
        return self.acks.collect(step.step)


@pytest.fixture
def rank(place):
    rank = Rank(place)
    assert rank.step(FIRST) == []
    return rank


def test_a_stale_id_is_taken_out_of_the_table_and_reported(rank):
    rank.table[1, 0] = 2
    assert rank.guard.vouches_for(1)
    assert rank.step(plan(2)) == [Finding(ticket=20, pool=0, column=0, block=2, owner=ACME)]
    assert rank.table.tolist() == [[1, 2, 0], [0, 4, 0]]
    rank.acks.judge(2, violated=True)
    assert not rank.guard.vouches_for(2)


def test_a_finding_holds_a_save_back_until_the_supervisor_has_dismissed_it(rank, monkeypatch):
    rank.table[1, 0] = 2
    assert rank.step(plan(2))
    monkeypatch.setattr(file_acks, "PATIENCE_SECONDS", 0)
    assert not rank.guard.vouches_for(2)
    rank.acks.judge(2, violated=False)
    assert rank.guard.vouches_for(2)


def test_an_id_becomes_stale_when_its_block_changes_hands(rank):
    found = rank.step(plan(2, scrub=[2], grants={2: ZEPHYR}))
    assert found == [Finding(ticket=10, pool=0, column=1, block=2, owner=ZEPHYR)]
    assert rank.kv.any(1).tolist() == [True, True, False, True, True, True]


def test_it_is_stale_too_if_the_new_owners_row_gets_the_block_in_that_step(rank):
    rank.table[1, 2], rank.lengths[1] = 2, 3
    found = rank.step(plan(2, scrub=[2], grants={2: ZEPHYR}, spans={"z": (0, 3)}))
    assert found == [Finding(ticket=10, pool=0, column=1, block=2, owner=ZEPHYR)]
    assert rank.table.tolist() == [[1, 0, 0], [3, 4, 2]]


def test_it_is_found_even_if_the_new_owners_row_has_a_fault_of_its_own(rank):
    rank.table[1, 0], rank.table[1, 2], rank.lengths[1] = 1, 2, 3
    found = rank.step(plan(2, scrub=[2], grants={2: ZEPHYR}, spans={"z": (0, 3)}))
    assert {finding.ticket for finding in found} == {10, 20}


def test_a_request_that_takes_over_a_row_gets_none_of_the_blocks_in_it(rank):
    rank.table[1, 2], rank.lengths[1] = 5, 3
    found = rank.step(
        plan(2, grants={5: 9}, left=["z"], joined={"z": (30, 9)}, spans={"z": (0, 3)})
    )
    assert [finding.ticket for finding in found] == [30]
    assert rank.table[1].tolist() == [0, 0, 5]


def test_litter_past_a_rows_end_is_taken_out_and_is_no_finding(rank):
    rank.table[0, 2] = 3
    assert rank.step(plan(2)) == []
    assert rank.table[0, 2] == 0


def test_a_block_that_never_reached_the_table_is_a_finding(rank):
    rank.lengths[0] = 3
    assert rank.step(plan(2, grants={5: ACME}, spans={"a": (0, 3)})) == [Finding(10, 0, 2, 0, 0)]


def test_a_row_that_the_rank_takes_to_be_shorter_than_it_is_is_a_finding(rank):
    rank.lengths[1] = 1
    for step in (2, 3):
        assert [finding.ticket for finding in rank.step(plan(step))] == [20]


def test_so_is_one_that_the_rank_does_not_lengthen_as_planned(rank):
    rank.table[0, 2] = 5
    assert rank.step(plan(2, grants={5: ACME}, spans={"a": (0, 3)})) == [Finding(10, 0, 2, 0, 0)]


def test_two_requests_that_swap_rows_unannounced_get_none_of_each_others_blocks(rank):
    rank.guard.begin(plan(2))
    rank.guard.check({"a": 1, "z": 0}, rank.tables)
    assert {finding.ticket for finding in rank.acks.collect(2)} == {10, 20}


def test_a_stale_id_far_down_a_row_that_has_grown_long_is_found(rank):
    rank.table = torch.ones(2, 200, dtype=torch.int32, device=rank.table.device)
    rank.table[1], rank.table[0, 149], rank.lengths[0] = 3, 4, 150
    rank.tables = [Table(rank.table, rank.lengths)]
    assert rank.step(plan(2, spans={"a": (0, 150)})) == [Finding(10, 0, 149, 4, ZEPHYR)]


def test_a_row_that_grows_a_block_at_a_time_is_checked_to_one_past_its_end(rank):
    rank.table = torch.ones(2, 3 * GRAIN, dtype=torch.int32, device=rank.table.device)
    rank.table[1], rank.tables = 3, [Table(rank.table, rank.lengths)]
    for stop in range(2, GRAIN + 2):
        rank.table[0, stop - 1], rank.table[0, stop], rank.lengths[0] = 1, 4, stop
        assert rank.step(plan(stop, spans={"a": (0, stop)})) == []
        assert rank.table[0, stop] == 0
    rank.table[0, stop], rank.lengths[0] = 4, stop + 1
    assert rank.step(plan(stop + 1, spans={"a": (0, stop + 1)})) == [
        Finding(10, 0, stop, 4, ZEPHYR)
    ]


def test_a_request_that_the_ledger_does_not_know_gets_no_block(rank):
    rank.step(plan(2, left=["z"]))
    assert rank.table[1].tolist() == [0, 0, 0]


def test_a_model_with_no_kv_pool_has_no_table_and_its_steps_are_answered():
    guard = TableGuard((answers := rig.file_acks()).sender(0), [], [])
    guard.begin(StepPlan(1, joined={"a": (10, ACME)}, spans={"a": ()}))
    guard.check({"a": 0}, [])
    assert answers.collect(1) == []


def test_the_audit_samples_a_block_a_second_and_counts_one_that_is_not_zero(rank):
    for step in (2, 3):
        rank.step(plan(step, scrub=[5]))
    rank.clock.now += 1
    rank.scrubber._zero = lambda blocks: None
    rank.step(plan(4, scrub=[0]))
    assert rank.acks.counts(Count.AUDITS) == rank.acks.counts(Count.FAILED_AUDITS) == [1]


def test_a_witness_counts_only_if_it_held_data_before_it_was_zeroed(rank):
    for step in (2, 3):
        rank.step(plan(step, scrub=[5], witness=[5]))
        assert rank.acks.counts(Count.WITNESSED) == [1]


def test_a_rank_that_does_not_answer_is_not_taken_to_have_found_nothing(monkeypatch):
    monkeypatch.setattr(file_acks, "PATIENCE_SECONDS", 0)
    (both := rig.file_acks(ranks=2)).sender(0).post(1, [])
    with pytest.raises(KvsealError, match="rank 1 did not confirm"):
        both.collect(1)


@rig.NO_GPU
def test_on_a_gpu_a_step_is_ordered_on_the_stream_and_the_host_does_not_wait():
    rank = Rank("cuda")
    rank.step(FIRST)
    rank.step(plan(2, scrub=[5], witness=[5]))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(4_000_000_000)
        rank.kv.fill_(7)
        rank.start(plan(3, scrub=[5], witness=[5], grants={5: ACME}))
        seen = rank.kv[5].clone()
        assert not stream.query()
    assert rank.acks.collect(3) == []
    stream.synchronize()
    assert not seen.any()


def test_a_save_waits_for_its_own_steps_answer_and_not_for_later_ones(gpu):
    rank, pauses = Rank("cpu"), []
    rank.table[1, 0] = 2
    for step in (FIRST, plan(2)):
        pauses.append(gpu.pause(gpu.model))
        rank.start(step)
    rank.acks.judge(1, violated=True)
    with gpu.threads(1, "save") as saver:
        vouched = saver.submit(rank.guard.vouches_for, 1)
        pauses[0].open()
        assert not vouched.result()
        assert rank.acks.sender(0).words[file_acks.STEP] == 1
    assert rank.guard._readback._read == 1
    pauses[1].open()


def test_no_step_is_confirmed_after_one_whose_answer_could_not_be_read(gpu, monkeypatch):
    monkeypatch.setattr(file_acks, "PATIENCE_SECONDS", 0)
    rank = Rank("cpu")
    with mock.patch.object(gpu, "download", side_effect=[RuntimeError, np.array([[SOUND]])]):
        for step in (FIRST, plan(2)):
            rank.start(step)
        assert not rank.guard.vouches_for(2)
        rank.guard._readback._thread.submit(int).result()
    with pytest.raises(KvsealError, match="did not confirm"):
        rank.acks.collect(1)


def test_a_step_after_a_rest_is_read_too(gpu, monkeypatch):
    monkeypatch.setattr("kvseal.state.readback.LINGER_SECONDS", 0)
    rank = Rank("cpu")
    for step in (FIRST, plan(2)):
        assert rank.step(step) == []
        rank.guard._readback._thread.submit(int).result()


def test_a_table_that_moves_between_two_like_steps_is_checked_where_it_is(rank):
    rank.table = rank.table.flip(0)
    rank.tables = [Table(rank.table, rank.lengths)]
    assert {finding.ticket for finding in rank.step(plan(2))} == {10, 20}


def test_a_row_whose_start_moves_on_as_it_grows_may_have_null_blocks_before_it(rank):
    rank.table[0, 0], rank.table[0, 2], rank.lengths[0] = 0, 5, 3
    assert rank.step(plan(2, grants={5: ACME}, spans={"a": (1, 3)})) == []


def test_pools_on_two_devices_are_refused():
    layers = [torch.zeros(6, 8), torch.zeros(6, 8, device="meta")]
    with pytest.raises(ConfigError, match="more than one device"):
        RankGuard(rig.file_acks().sender(0), [Pool(rig.spec(6), layers)])


@pytest.mark.parametrize("place", rig.DEVICES)
def test_the_hosts_short_cut_agrees_with_looking_every_entry_up(place, monkeypatch):
    monkeypatch.setattr(tables, "SHORT", 10)  # so that there are rows of both kinds
    chance, owners, requests = random.Random(0), Owners(12), RankRequests(tables=1)
    batch = BatchRows(requests, tables=1, rows=4)
    host, whole = HostCheck(owners), Checks([owners], device.at(torch.device(place)))
    table, running, found_any = torch.zeros(4, 40, dtype=torch.int32), {}, 0
    entries, stopped = table.numpy(), []
    for step in range(1, 3000):
        this = plan(step, left=stopped)
        row = chance.randrange(4)
        name, owner, stop = running.get(row) or (str(step), chance.randint(1, 2), 0)
        if not stop:
            this.joined[name] = step, owner
        # It mostly grows by a block of its own, and now and then something goes wrong.
        own = [block for block in range(12) if owners.of(block) == owner] or [0]
        if stop < 40:
            grown = min(stop + chance.choice([1, 1, 1, 2, 20]), 40)
            entries[row, stop:grown] = chance.choices(own, k=grown - stop)
            running[row], this.spans[name] = (name, owner, grown), (chance.randint(0, 1), grown)
        if chance.random() < 0.1:
            entries[row, chance.choice([stop % 40, chance.randrange(40)])] = chance.randint(-1, 13)
        if chance.random() < 0.05:
            this.changes["kv"].grants[chance.randint(1, 11)] = chance.randint(0, 2)
            owners.follow(this.changes["kv"], step)

        requests.follow(this)
        (rows,) = batch.rows({name: row for row, (name, _, _) in running.items()})
        copy = table.to(place, copy=True)
        facts = np.column_stack([range(4), rows.owners, rows.starts, rows.stops])[: rows.height]
        check = whole.prepare_blocks([BlockTable(copy, min(rows.width, 40))], facts)
        [answers] = check.launch()().tolist()
        wanted = {row: unpack(answer) for row, answer in enumerate(answers) if answer != SOUND}
        assert {row: (at, block) for row, at, block in sorted(host.confine(table, rows))} == wanted
        assert table[: rows.height].tolist() == copy[: rows.height].tolist()
        stopped = [running.pop(row)[0] for row in wanted]
        found_any += bool(wanted)
    assert 100 < found_any < 1500
