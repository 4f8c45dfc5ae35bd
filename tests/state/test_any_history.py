"""Whatever happens, in whatever order: a small engine round the real ledger, sentries and tensors.

Steps stay in flight, ranks run at their own pace, transfers end late, and tables get stale ids.
Each boundary's requests write its mark, so the tensors themselves say whose data is where.
"""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest
import torch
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
from kvseal.state.guard import RankGuard, Table
from kvseal.state.ledger import Ledger, Ticket
from kvseal.state.scrubber import Scrubber
from kvseal.state.snapshot import Cause
from kvseal.state.tables import DeviceCheck, HostCheck
from tests.state import rig

BLOCKS, ROWS, SLOTS, IN_FLIGHT, TTL = 6, 3, 8, 3, 10
TENANTS = st.sampled_from(["acme", "zephyr", "third"])
PICK = st.integers(0, ROWS - 1)


@dataclass(eq=False)
class Request:
    ticket: Ticket
    mark: int
    row: int
    blocks: list[int] = field(default_factory=list)


@dataclass
class Step:
    plan: object
    tables: dict[Request, list[int]]
    violators: set[Request]
    transfers: list


class Rank:
    def __init__(self, number, board):
        self.kv = torch.zeros(BLOCKS, SLOTS, dtype=torch.int32)
        self.table = torch.zeros(ROWS, BLOCKS, dtype=torch.int32)
        self.lengths = np.zeros(ROWS, dtype=np.int32)
        self.tables = [Table(self.table, self.lengths)]
        self.guard = RankGuard(number, board, Scrubber([self.kv], BLOCKS), self.tables)
        if number:  # the check that a GPU would run
            self.guard._checks = [DeviceCheck(self.guard._owners, self.kv.device)]
        self.queue, self.transfers = deque(), []

    def execute(self):
        step = self.queue.popleft()
        self.guard.begin(step.plan)
        for request, blocks in step.tables.items():
            self.table.numpy()[request.row, : len(blocks)] = blocks
            self.lengths[request.row] = len(blocks)
        rows = {request.ticket.request_id: request.row for request in step.tables}
        self.guard.check(rows, self.tables)
        for request, blocks in step.tables.items():
            # A violator's output is thrown away, but it must still not touch another's block.
            used = self.table[request.row, : len(blocks)].tolist()
            assert request in step.violators or used == blocks
            self.use(request, [block % BLOCKS for block in used])
        self.transfers += step.transfers

    def use(self, request, blocks):
        kv = self.kv.numpy()
        assert set(kv[[block for block in blocks if block]].flat) <= {0, request.mark}
        kv[blocks, request.ticket.number % SLOTS] = request.mark


class Engine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.clock, self.board = rig.Clock(), rig.board(ranks=2)
        self.policy, self.generations = {"ttl": TTL}, Counter()
        self.ledger = Ledger(BLOCKS, rig.snapshot(**self.policy), self.unindex, self.clock)
        self.ranks = [Rank(number, self.board) for number in range(2)]
        self.free, self.references, self.index = list(range(1, BLOCKS)), Counter(), {}
        self.running, self.in_flight, self.transfers = [], deque(), []
        self.marks, self.names = {}, map(str, itertools.count())

    def unindex(self, blocks):
        self.index = {key: block for key, block in self.index.items() if block not in blocks}

    def pick(self, number):
        return self.running[number % len(self.running)]

    def hold(self, request, block):
        if not self.references[block]:
            self.free.remove(block)
        self.references[block] += 1
        request.blocks.append(block)
        assert self.ledger.claim(request.ticket, [block]) == []
        self.ledger.span_each({request.ticket.request_id: (0, len(request.blocks))})

    def end(self, request, cause):
        self.running.remove(request)
        for block in request.blocks:
            self.references[block] -= 1
            if not self.references[block]:
                if not self.ledger.release({block: block in self.index.values()}):
                    self.free.append(block)
                else:
                    self.unindex([block])
                    self.free.insert(0, block)
        if cause:
            self.ledger.abandon(request.ticket, cause)
        self.ledger.dismiss(request.ticket)

    @initialize()
    def begin_with_a_request(self):
        self.admit("acme")

    @precondition(lambda self: len(self.running) < ROWS)
    @rule(tenant=TENANTS)
    def admit(self, tenant):
        salt = rig.salt(tenant, self.generations[tenant])
        ticket = self.ledger.admit(next(self.names), salt, rig.RING.identity)
        row = min(set(range(ROWS)) - {request.row for request in self.running})
        request = Request(ticket, self.marks.setdefault(salt, len(self.marks) + 1), row)
        self.running.append(request)
        while not ticket.owner.bar and (hit := self.index.get((salt, len(request.blocks)))):
            self.ledger.share([hit])
            self.hold(request, hit)
        if self.free:
            self.grow(len(self.running) - 1, whole=True)

    @precondition(lambda self: self.running and self.free)
    @rule(number=PICK, whole=st.booleans())
    def grow(self, number, whole):
        request, block = self.pick(number), self.free[0]
        self.unindex([block])
        self.ledger.allocate([block])
        if whole:
            self.index.setdefault((request.ticket.owner.salt, len(request.blocks)), block)
        self.hold(request, block)

    @precondition(lambda self: self.running)
    @rule(number=PICK, cause=st.sampled_from([None, Cause.ABORTED, Cause.PREEMPTED]))
    def finish(self, number, cause):
        self.end(self.pick(number), cause)

    @precondition(lambda self: self.running)
    @rule(number=PICK)
    def plan_a_transfer(self, number):
        request = self.pick(number)
        self.transfers.append((request, self.ledger.lease(request.ticket), list(request.blocks)))

    @precondition(lambda self: any(rank.transfers for rank in self.ranks))
    @rule()
    def transfers_go_on(self):
        """A save reads and a load writes, at any time after its step, and as often as it likes."""
        for rank in self.ranks:
            for request, lease, blocks in rank.transfers:
                if rank.guard.holds(lease, blocks):
                    rank.use(request, blocks)

    @rule(stale=st.none() | st.tuples(PICK, st.integers(-1, BLOCKS)))
    def schedule(self, stale):
        if len(self.in_flight) == IN_FLIGHT:
            self.confirm()
        tables = {request: list(request.blocks) for request in self.running if request.blocks}
        violators = set()
        if stale and tables:
            request, block = list(tables)[stale[0] % len(tables)], stale[1]
            tables[request][-1] = block
            if block not in request.ticket.owner.blocks:
                violators.add(request)
        step = Step(self.ledger.close_step(), tables, violators, self.transfers)
        self.transfers = []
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
        found = [self.ledger.ticket_numbered(f.ticket) for f in self.board.collect(step.plan.step)]
        self.ledger.confirm_step()
        assert set(found) == {request.ticket for request in step.violators}
        for request in step.violators:
            self.ledger.wipe_null_block()
            if request in self.running:
                self.end(request, Cause.VIOLATION)

    @rule(
        purged=st.none() | TENANTS,
        enabled=st.booleans(),
        scrub=st.sampled_from(["Deferred", "Immediate"]),
    )
    def change_the_policy(self, purged, enabled, scrub):
        self.generations.update(filter(None, [purged]))
        tenants = {name: TenantPolicy(generation=n) for name, n in self.generations.items()}
        self.policy |= {"enabled": enabled, "scrub": scrub, "tenants": tenants}
        self.ledger.follow(rig.snapshot(**self.policy))

    @rule(seconds=st.integers(1, TTL))
    def time_passes(self, seconds):
        self.clock.now += seconds
        self.ledger.expire()

    @invariant()
    def no_block_holds_two_boundaries_data(self):
        for rank in self.ranks:
            assert all(len(set(block) - {0}) <= 1 for block in rank.kv[1:].tolist())

    @invariant()
    def every_block_is_in_one_state(self):
        states = self.ledger.states()
        assert min(states.values()) >= 0
        assert states["pinned"] == BLOCKS - 1 - len(self.free)

    @invariant()
    def a_purge_that_is_confirmed_has_left_nothing(self):
        if self.ledger.stale() == (0, 0):
            bar = self.ledger.snapshot.bar
            purged = {m for s, m in self.marks.items() if bar(s, rig.RING.identity) is Cause.PURGED}
            assert not purged & {m for rank in self.ranks for m in rank.kv[1:].flatten().tolist()}

    def teardown(self):
        """An engine that is left alone ends with a pool of zeros, and remembers nobody."""
        for request in list(self.running):
            self.end(request, None)
        self.time_passes(TTL)
        self.schedule(None)
        while self.in_flight:
            self.confirm()
            if self.ledger.has_work:
                self.schedule(None)
        self.transfers_go_on()
        assert not any(rank.kv.any() for rank in self.ranks)
        assert self.ledger.states()["clean"] == BLOCKS - 1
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


@pytest.mark.wide
def test_nor_does_any_of_many_more_histories_that_are_new_in_each_run():
    longer = settings(SEARCH, max_examples=1000, derandomize=False, print_blob=True)
    run_state_machine_as_test(Engine, settings=longer)


@pytest.mark.parametrize(
    ("part", "guard", "answer"),
    [
        (Scrubber, "zero", None),
        (RankGuard, "holds", True),
        (HostCheck, "confine", None),
        (DeviceCheck, "confine", None),
        (Ledger, "wipe_null_block", None),
        (Ledger, "stale", (0, 0)),
    ],
)
def test_the_search_finds_a_leak_when_a_guard_is_taken_out(part, guard, answer):
    once = settings(SEARCH, phases=[Phase.generate], report_multiple_bugs=False)
    with mock.patch.object(part, guard, return_value=answer), pytest.raises(AssertionError):
        run_state_machine_as_test(Engine, settings=once)
