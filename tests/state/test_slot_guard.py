"""The check of a table that names a slot for each token, on each device."""

import numpy as np
import pytest
import torch

from kvseal.state import device
from kvseal.state.kernels import torch_checks as slots
from kvseal.state.known_slots import KnownSlots
from kvseal.state.owners import Owners
from kvseal.state.plan import NOBODY, BlockChanges, StepPlan
from kvseal.state.pools import Pool, PoolKind
from kvseal.state.slot_guard import SlotGuard, Slots, Window
from tests.state import rig
from tests.state.rig import plan

ACME, ZEPHYR = 1, 2
SOUND = [[6, 7, 8, 3], [9, 9, 9, 9], [2, 3, 4, 5]]


class Rank:
    """Blocks have two slots. Ticket 10 has the last row, and ticket 20 most of the first."""

    def __init__(self, place):
        self.acks = rig.file_acks()
        pool = Pool(rig.spec(6, block_size=2), [torch.ones(12, 4, device=place)])
        self.guard = SlotGuard(self.acks.sender(0), [pool])
        self.table = torch.tensor(SOUND, dtype=torch.int32, device=place)
        self.rows = torch.tensor([2, 0], device=place)
        self.written = torch.tensor([4, 5, 8], device=place)

    def step(self, plan):
        """Returns the ticket, the block and its owner of each finding."""
        self.guard.begin(plan)
        numbers = np.array([[10, 20], [ACME, ZEPHYR], [4, 3], [2, 1]])
        self.guard.check(*numbers[:2], [Slots(*numbers[2:], self.table, self.rows, self.written)])
        return [(one.ticket, one.block, one.owner) for one in self.acks.collect(plan.step)]


@pytest.fixture
def rank(place):
    rank = Rank(place)
    assert rank.step(plan(1, grants={1: ACME, 2: ACME, 3: ZEPHYR, 4: ZEPHYR})) == []
    assert rank.table.tolist() == SOUND
    return rank


@pytest.mark.parametrize("most", [slots.MOST_SLOTS, 1], ids=["at once", "in parts"])
@pytest.mark.parametrize(
    ("column", "left"), [(0, [0, 0, 8, 3]), (1, [6, 0, 8, 3]), (2, [6, 7, 0, 3])]
)
def test_anothers_slot_is_taken_out_and_reported(rank, monkeypatch, column, left, most):
    monkeypatch.setattr(slots, "MOST_SLOTS", most)
    rank.table[0, column] = 4
    assert rank.step(plan(2)) == [(20, 2, ACME)]
    assert rank.table[0].tolist() == left


def test_rows_are_checked_together_only_while_that_pads_them_by_little():
    lengths = np.array([1 << 19, *[1 << 13] * 1000])
    parts = [(part[0], part[-1] + 1) for part in slots.parts(lengths)]
    assert parts == [(0, 2), (2, 514), (514, 1001)]


def test_a_write_to_anothers_slot_goes_to_the_null_block(rank):
    rank.written[1] = 7
    assert rank.step(plan(2)) == [(10, 3, ZEPHYR)]
    assert rank.written.tolist() == [4, 0, 8]


@pytest.mark.parametrize(("grants", "owner"), [({}, NOBODY), ({1: ZEPHYR}, ZEPHYR)])
def test_a_slot_becomes_stale_when_its_block_is_zeroed(rank, grants, owner):
    assert rank.step(plan(2, scrub=[1], grants=grants)) == [(10, 1, owner)]
    assert rank.table[2].tolist() == [0, 0, 4, 5]


@pytest.mark.parametrize("slot", [-9, 0, 12, 2**31 - 1])
def test_a_slot_outside_the_pool_is_nobodys(rank, slot):
    rank.table[2, 0] = slot
    assert [(ticket, owner) for ticket, _, owner in rank.step(plan(2))] == [(10, NOBODY)]
    assert rank.table[2, 0] == 0


@pytest.mark.parametrize("pool", [0, 1])
def test_each_pool_is_checked_by_its_own_ids(place, pool):
    """Block 3 is the request's in every space but one. The second pool has two tables."""
    specs = [rig.spec(6, 2), rig.spec(6, 2, PoolKind.CHECKPOINT, "states")]
    acks = rig.file_acks()
    guard = SlotGuard(acks.sender(0), [Pool(s, [torch.ones(6, 4, device=place)]) for s in specs])
    grants = [{1: ACME, 3: ZEPHYR if at == pool else ACME} for at in range(2)]
    guard.begin(StepPlan(1, {s.space.name: BlockChanges(grants=grants.pop(0)) for s in specs}))
    rows, first = [[6, 7, 2], [1], [3]], torch.tensor([0], device=place)
    tables = [torch.tensor([row], dtype=torch.int32, device=place) for row in rows]
    used = [
        Slots(*np.array([[one.size(1)], [0]]), one, first, first[:0], min(at, 1))
        for at, one in enumerate(tables)
    ]
    with pytest.raises(ValueError, match="each pool"):
        guard.check(np.array([10]), np.array([ACME]), used[1:])
    guard.check(np.array([10]), np.array([ACME]), used)
    assert [(one.pool, one.block) for one in acks.collect(1)] == [(pool, 3)]
    assert [one.tolist()[0] for one in tables] == [[[0, 0, 2], [1], [3]], [rows[0], [1], [0]]][pool]


class Windowed:
    """Blocks have two slots. ACME's row has blocks 1 to 3, and its window has left the first."""

    def __init__(self, place):
        self.acks, specs = rig.file_acks(), [rig.spec(5, 2), rig.spec(4, 2, space="windows")]
        pools = [Pool(one, [torch.ones(one.space.size, 4, device=place)]) for one in specs]
        self.guard, self.rows = (
            SlotGuard(self.acks.sender(0), pools),
            torch.tensor([0], device=place),
        )
        grants = {
            "kv": {1: ACME, 2: ACME, 3: ACME, 4: ZEPHYR},
            "windows": {1: ACME, 2: ACME, 3: ZEPHYR},
        }
        self.guard.begin(StepPlan(1, {at: BlockChanges(grants=its) for at, its in grants.items()}))
        self.table = torch.tensor([[2, 3, 4, 5, 6]], dtype=torch.int32, device=place)
        self.mapping = torch.tensor([0, 0, 0, 0, 4, 5, 2, 3, 6, 7], device=place)
        self.written = torch.tensor([7], device=place)

    def found(self):
        main = Slots(*np.array([[5], [1]]), self.table, self.rows, self.written)
        window = main._replace(pool=1, window=Window(self.mapping, np.array([2])))
        self.guard.check(np.array([10]), np.array([ACME]), [main, window])
        return [(one.pool, one.block, one.owner) for one in self.acks.collect(1)]


def test_what_a_window_has_left_may_map_to_nothing(place):
    assert (rank := Windowed(place)).found() == []
    assert rank.mapping.tolist() == [0, 0, 0, 0, 4, 5, 2, 3, 6, 7]


@pytest.mark.parametrize("slot", [4, 5, 6, 7], ids=["first", "second", "last", "written"])
def test_a_window_that_maps_to_anothers_slot_is_unmapped_and_reported(place, slot):
    (rank := Windowed(place)).mapping[slot] = 6 + slot % 2
    assert [pool for pool, _, _ in rank.found()] == [1]
    assert (rank.mapping[slot], rank.mapping[8:].tolist()) == (0, [6, 7])


def test_anothers_slot_in_a_windows_row_leaves_its_owners_mapping_alone(place):
    rank = Windowed(place)
    rank.table[0, 2:4], rank.written[0], rank.mapping[0] = torch.tensor([8, 9]), 9, 6
    assert rank.found() == [(0, 4, ZEPHYR)]
    assert rank.mapping.tolist() == [0, 0, 0, 0, 4, 5, 2, 3, 6, 7]


def test_a_mapping_that_a_kernel_could_overrun_is_refused(place):
    rank = Windowed(place)
    rank.mapping = rank.mapping[:-1]
    with pytest.raises(ValueError, match="shorter than the pool"):
        rank.found()


def test_a_batch_of_no_requests_is_confirmed(rank):
    none = np.empty(0, dtype=np.int64)
    rank.guard.begin(plan(2))
    rank.guard.check(none, none, [Slots(none, none, rank.table, rank.rows[:0], rank.written[:0])])
    assert rank.acks.collect(2) == []


def test_a_step_that_names_no_destinations_has_its_rows_checked(rank):
    rank.table[0, 2], numbers = 4, np.array([[10, 20], [ACME, ZEPHYR], [4, 3], [0, 0]])
    rank.guard.begin(plan(2))
    rank.guard.check(*numbers[:2], [Slots(*numbers[2:], rank.table, rank.rows, rank.written[:0])])
    assert [finding.ticket for finding in rank.acks.collect(2)] == [20]


def test_destinations_that_belong_to_no_request_do_not_pass_unchecked(rank):
    rank.written = torch.cat([rank.written, rank.written])
    with pytest.raises(ValueError, match="not those of its batch"):
        rank.step(plan(2))


def test_a_row_that_passed_does_not_pass_for_another_owner(rank):
    rank.rows = rank.rows.flip(0)
    assert {ticket for ticket, _, _ in rank.step(plan(2))} == {10, 20}


@pytest.mark.parametrize("size", [1, 3])
def test_the_hosts_short_cut_passes_just_what_the_full_check_would_leave_alone(size):
    chance, owners = np.random.default_rng(size), Owners(16)
    known, full = KnownSlots(owners, size), slots.Checks([owners], device.at(torch.device("cpu")))
    table, passed = torch.zeros(4, 12, dtype=torch.int32), 0
    entries, facts = table.numpy(), np.zeros((5, 4), dtype=np.int64)
    owners.follow(BlockChanges(grants={block: 1 + block % 2 for block in range(1, 16)}), 0)
    facts[0] = 1
    for step in range(400):
        row, luck = chance.integers(4), chance.random()
        if luck < 0.05:
            owners.follow(BlockChanges(grants={int(chance.integers(3, 16)): 1 + step % 2}), step)
        elif luck < 0.1:
            entries[row, chance.integers(12)] = chance.integers(-1, 17 * size)
        elif luck < 0.15 or facts[2, row] == 12:
            facts[:3, row] = 1 + step % 2, 0, chance.integers(facts[2, row] + 1) * (luck < 0.13)
        else:
            at, own = facts[2, row], np.flatnonzero(owners.by_block == facts[0, row])
            entries[row, at] = entries[row, at - 1] + 1 if at % size else chance.choice(own) * size
            facts[2, row] += 1
        batch, before = chance.permutation(4)[:3], table.clone()
        used = slots.SlotTable(table, torch.tensor(batch), torch.zeros(0, dtype=torch.int64), size)
        is_sound = known.are_sound(used, facts[:, batch])
        strays = full.confine_slots([used], facts[None, :, batch])()[0, 0] != slots.SOUND
        assert is_sound == (torch.equal(table, before) and not strays.any())
        facts[2, batch[strays]] = 0
        passed += is_sound
    assert 200 < passed < 390


def test_a_block_whose_slots_count_up_into_the_next_block_is_foreign(rank):
    rank.table[2, 2:] = torch.tensor([5, 6])
    assert [ticket for ticket, _, _ in rank.step(plan(2))] == [10]
    assert rank.table[2].tolist() == [2, 3, 0, 0]


@pytest.mark.parametrize("row", [-1, 3])
def test_a_row_that_is_outside_the_table_is_a_finding_and_harms_no_other(rank, row):
    rank.rows[0] = row
    assert rank.step(plan(2)) == [(10, 0, NOBODY)]
    assert rank.table.tolist() == SOUND


def test_a_row_that_two_requests_name_is_nulled_and_no_more(rank):
    rank.rows[:] = 1
    assert {ticket for ticket, _, _ in rank.step(plan(2))} == {10, 20}
    assert rank.table[1].tolist() == [0] * 4


def test_the_short_cut_leaves_a_row_that_two_requests_name_to_the_full_check():
    (owners := Owners(4)).follow(BlockChanges(grants={1: ACME}), 1)
    table, none = torch.ones(1, 1, dtype=torch.int32), torch.zeros(0, dtype=torch.int64)
    facts = np.array([[ACME, 0, 1, 0, 0]] * 2).T
    twice = slots.SlotTable(table, torch.tensor([0, 0]), none, 1)
    assert not KnownSlots(owners, 1).are_sound(twice, facts)
