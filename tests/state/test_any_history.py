"""Whatever happens, in whatever order, with whatever pools: no boundary touches another's data.

Steps stay in flight, ranks run at their own pace, transfers end late, and tables get stale ids.
"""

import itertools
import sys
from collections import Counter, deque
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvseal.core.policy import TenantPolicy
from kvseal.state.blocks import BlockLedger
from kvseal.state.guard import RankGuard
from kvseal.state.kernels.torch_checks import Checks
from kvseal.state.ledger import Ledger
from kvseal.state.pools import PoolKind
from kvseal.state.salts import Holder
from kvseal.state.scrubber import Scrubber
from kvseal.state.snapshot import Cause
from kvseal.state.tables import HostCheck
from tests.state import rig
from tests.state.small_engine import ROWS, Rank, Scheduler, Step

IN_FLIGHT, TTL = 3, 10
TENANTS = st.sampled_from(["acme", "zephyr", "third"])
PICK = st.integers(0, ROWS - 1)
SPACES = st.lists(st.sampled_from("ab"), min_size=3, max_size=3)


class Engine(RuleBasedStateMachine):
    drawn = set()  # noqa: RUF012 - the kinds that have outgrown a window, in all histories

    @initialize(
        kinds=st.permutations(PoolKind),
        spaces=SPACES,
        fewer=st.integers(0, 2),
        shares_a_file=st.booleans(),
    )
    def start(self, kinds, spaces, fewer, shares_a_file):
        pools = list(zip(kinds, spaces, strict=True))[fewer:]
        sizes = Counter(space for _, space in pools)
        self.specs = [
            rig.spec(1 + 5 * sizes[space], 1, kind, space, window=2 * (kind is PoolKind.WINDOW))
            for kind, space in pools
        ]
        acks = rig.file_acks(ranks=2) if shares_a_file else rig.MessageAcks(ranks=2)
        self.clock, self.policy, self.generations = rig.Clock(), {"ttl": TTL}, Counter()
        self.scheduler = scheduler = Scheduler(self.specs, acks, self.clock)
        self.supervisor, self.ledger = scheduler.supervisor, scheduler.ledger
        self.supervisor.follow(rig.snapshot(**self.policy))
        self.ranks = [Rank(acks.sender(0), self.specs)]
        with rig.SimulatedGpu().installed():
            self.ranks.append(Rank(acks.sender(1), self.specs))
        self.running, self.in_flight, self.transfers = scheduler.running, deque(), []
        self.marks, self.names = {}, map(str, itertools.count())
        self.admit("acme")

    def pick(self, number):
        return self.running[number % len(self.running)]

    @precondition(lambda self: len(self.running) < ROWS)
    @rule(tenant=TENANTS)
    def admit(self, tenant):
        holder = Holder(rig.salt(tenant, self.generations[tenant]), rig.RING.identity)
        mark = self.marks.setdefault(holder, len(self.marks) + 1)
        self.scheduler.admit(next(self.names), holder, mark)

    @precondition(lambda self: self.running)
    @rule(number=PICK, whole=st.booleans(), tokens=st.integers(1, 3))
    def grow(self, number, whole, tokens):
        for _ in range(tokens):
            self.scheduler.grow(request := self.pick(number), whole)
        if request.length > 3:
            self.drawn.update(spec.kind for spec in self.specs)

    @precondition(lambda self: self.running)
    @rule(number=PICK, how=st.sampled_from([{}, {"aborted": True}, {"preempted": True}]))
    def finish(self, number, how):
        self.scheduler.end(self.pick(number), **how)

    @precondition(lambda self: self.running)
    @rule(number=PICK)
    def plan_a_transfer(self, number):
        request = self.pick(number)
        for pool, table in enumerate(request.tables):
            blocks = list(filter(None, table))
            self.transfers.append((request, self.ledger.lease(request.ticket), pool, blocks))

    @precondition(lambda self: any(rank.transfers for rank in self.ranks))
    @rule()
    def transfers_go_on(self):
        """A save reads and a load writes, at any time after its step, and as often as it likes."""
        for rank in self.ranks:
            for request, lease, pool, blocks in rank.transfers:
                if rank.guard.holds(pool, lease, blocks):
                    rank.use(request, pool, blocks)

    @rule(stale=st.none() | st.tuples(PICK, PICK, st.integers(-1, 6)))
    def schedule(self, stale):
        if len(self.in_flight) == IN_FLIGHT:
            self.confirm()
        tables = {request: list(map(list, request.tables)) for request in self.running}
        violators = set()
        if stale and tables:
            request, pool, block = self.pick(stale[0]), stale[1] % len(self.specs), stale[2]
            tables[request][pool][-1] = block
            if block not in request.ticket.owner.blocks[self.specs[pool].space.name]:
                violators.add(request)
        plan = self.supervisor.plan_step(request.ticket for request in tables)
        step, self.transfers = Step(plan, tables, violators, self.transfers), []
        for queue in (self.in_flight, *(rank.queue for rank in self.ranks)):
            queue.append(step)

    @precondition(lambda self: self.in_flight)
    @rule(number=st.integers(0, 1))
    def one_rank_gets_ahead(self, number):
        if self.ranks[number].queue:
            self.ranks[number].execute()

    @precondition(lambda self: self.in_flight)
    @rule()
    def confirm(self):
        for rank in self.ranks:
            if len(rank.queue) == len(self.in_flight):
                rank.execute()
        step = self.in_flight.popleft()
        computed = {request.ticket: len(tables[0]) - 1 for request, tables in step.tables.items()}
        with mock.patch.object(self.supervisor._report, "violation") as report:
            self.supervisor.confirm_step(computed.get)
        assert {call.args[0].ticket for call in report.mock_calls} == {
            request.ticket for request in step.violators
        }
        assert not step.violators.intersection(self.running)

    @rule(
        purged=st.none() | TENANTS,
        enabled=st.booleans(),
        scrub=st.sampled_from(["Deferred", "Immediate"]),
    )
    def change_the_policy(self, purged, enabled, scrub):
        self.generations.update(filter(None, [purged]))
        tenants = {name: TenantPolicy(generation=n) for name, n in self.generations.items()}
        self.policy |= {"enabled": enabled, "scrub": scrub, "tenants": tenants}
        self.supervisor.follow(rig.snapshot(**self.policy))

    @rule(seconds=st.integers(1, TTL))
    def time_passes(self, seconds):
        self.clock.now += seconds
        self.supervisor.answer("tick")

    @invariant()
    def no_block_holds_two_boundaries_data(self):
        assert all(len(marks) <= 1 for rank in self.ranks for marks in rank.marks())

    @invariant()
    def every_block_is_in_one_state(self):
        for name, space in self.scheduler.spaces.items():
            states = self.ledger.spaces[name].states()
            assert min(states.values()) >= 0
            assert states["pinned"] == len(+space.references)

    @invariant()
    def a_purge_that_is_confirmed_has_left_nothing(self):
        if self.ledger.stale() == (0, 0):
            bar = self.ledger.snapshot.bar
            purged = {mark for holder, mark in self.marks.items() if bar(holder) is Cause.PURGED}
            assert not any(purged & marks for rank in self.ranks for marks in rank.marks())

    def teardown(self):
        """An engine that is left alone ends with pools of zeros, and remembers nobody."""
        if sys.exc_info()[0] or not hasattr(self, "names"):
            return
        for request in list(self.running):
            self.scheduler.end(request)
        self.time_passes(TTL)
        self.schedule(None)
        while self.in_flight:
            self.confirm()
            if self.ledger.has_work:
                self.schedule(None)
        self.transfers_go_on()
        assert not any(kv.any() for rank in self.ranks for kv in rank.kv.values())
        assert self.ledger.states()["clean"] == 5 * len(self.specs)
        assert self.ledger._owners == self.ledger._tickets == {}


SEARCH = settings(
    max_examples=50,
    derandomize=True,
    stateful_step_count=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def test_no_history_lets_one_boundary_touch_anothers_data():
    run_state_machine_as_test(Engine, settings=SEARCH)
    assert Engine.drawn == set(PoolKind)


@pytest.mark.wide
def test_nor_does_any_of_many_more_histories_that_are_new_in_each_run():
    longer = settings(SEARCH, max_examples=1000, derandomize=False, print_blob=True)
    run_state_machine_as_test(Engine, settings=longer)


@pytest.mark.parametrize(
    ("part", "guard", "answer"),
    [
        (Scrubber, "zero", None),
        (RankGuard, "holds", True),
        (HostCheck, "confine", []),
        (Checks, "_confine_blocks", None),
        (BlockLedger, "wipe_null_block", None),
        (Ledger, "stale", (0, 0)),
    ],
)
def test_the_search_finds_a_leak_when_a_guard_is_taken_out(part, guard, answer):
    once = settings(SEARCH, phases=[Phase.generate], report_multiple_bugs=False)
    with mock.patch.object(part, guard, return_value=answer), pytest.raises(AssertionError):
        run_state_machine_as_test(Engine, settings=once)
