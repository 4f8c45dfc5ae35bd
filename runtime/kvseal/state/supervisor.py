"""The step protocol, for every engine: plan, confirm, expire, purge and fault.

Nothing that a request does may raise here, because that would stop the engine for every tenant.
"""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from kvseal.state import metrics
from kvseal.state.acks import Count, RankAcks
from kvseal.state.ledger import Ledger
from kvseal.state.plan import Finding, StepPlan
from kvseal.state.pools import PoolSpec, spaces_of
from kvseal.state.report import Report, Status, Violation
from kvseal.state.salts import Holder, SaltVerifier
from kvseal.state.snapshot import Cause, PolicySnapshot
from kvseal.state.tickets import Owner, Ticket
from kvseal.state.turns import BoundaryRoundRobin

if TYPE_CHECKING:
    from kvseal.engines.contract import SchedulerHooks

log = logging.getLogger(__name__)

Call = Literal["attach", "tick", "evidence", "purge_reserved"]


class Supervisor:
    """One for each of an engine's schedulers. `engines.contract` says when to call what.

    `hit_tokens` is the length of the shortest hit, or 0 with no prefix cache. Where each rank has
    a scheduler, all come to the same counts and incidents, so only one of them `reports`.
    """

    def __init__(
        self,
        hooks: "SchedulerHooks",
        pools: Sequence[PoolSpec],
        acks: RankAcks,
        *,
        revision: str,
        hit_tokens: int,
        reports: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.pools, self.acks = pools, acks
        self.ledger = Ledger(spaces_of(pools), hooks.unindex, clock)
        self.turns = BoundaryRoundRobin()
        self.violated = False
        self.per_boundary = True
        """Whether a step may hold only the requests of the boundary whose turn it is."""
        self.followers: list[Callable[[PolicySnapshot], None]] = []
        """Other caches, which are given the policy whenever the ledger is, and at each tick."""
        self.staged: Callable[[], int] = lambda: 0
        """How many blocks on their way to or from the store a purge must still wait for."""
        self._hooks = hooks
        self._hit_tokens = hit_tokens
        self._salts = SaltVerifier(revision, clock)
        self._report = Report(self.ledger, acks) if reports else None
        self._violations: list[Violation] = []
        # Each step's number, whether the engine computes it, and what the scheduler's check found.
        self._in_flight: deque[tuple[int, bool, list[Violation]]] = deque()
        self._saves: deque[Owner] = deque()
        self._saves_ended, self._logs_batches = 0, False

    # The policy

    def follow(self, snapshot: PolicySnapshot) -> None:
        """Apply the policy and the keyring. It is quick if they have not changed."""
        self._salts.follow(snapshot.ring)
        self.ledger.follow(snapshot)
        self.per_boundary = snapshot.policy.batching == "PerBoundary"
        self._logs_batches = bool(self._report) and log.isEnabledFor(logging.DEBUG)
        for follower in self.followers:
            follower(snapshot)

    def weight_of(self, tenant: str) -> int:
        """A tenant's share of a busy engine, by its label."""
        snapshot = self.ledger.snapshot
        return snapshot.policy.for_label(snapshot.ring, tenant).weight if snapshot.ring else 1

    def answer(self, call: Call) -> Any:
        """The answer to a call from the API process. Call it between steps."""
        match call:
            case "attach":
                return {"hit_tokens": self._hit_tokens, "has_blocks": bool(self.pools)}
            case "tick":
                return self._tick()
            case "evidence":
                return self._report and self._report.evidence()
            case "purge_reserved":
                return self.ledger.purge_reserved()

    # Requests

    def verify(self, salt: object) -> Holder | None:
        """Whose a request is, or None if it must be refused."""
        return self._salts.verify(salt)

    def admit(self, request_id: str, holder: Holder, request: object) -> Ticket:
        """Give a request its ticket, before it is given any block."""
        ticket = self.ledger.admit(request_id, holder)
        ticket.request = request
        return ticket

    def preempt(self, ticket: Ticket) -> None:
        """Note that a request has lost its blocks, and will begin again."""
        self.ledger.abandon(ticket, Cause.PREEMPTED)
        ticket.preempted_in = self.ledger.step

    def finish(self, ticket: Ticket, *, aborted: bool) -> None:
        """End a ticket. What an aborted request alone has used is not kept."""
        if aborted:
            self.ledger.abandon(ticket, Cause.ABORTED)
        self.ledger.dismiss(ticket)

    def count_prompt(self, ticket: Ticket, tokens: int, in_engine: int, in_store: int) -> None:
        """Count where a prompt's KV came from, once for each request."""
        if self._report and not ticket.owner.is_reserved:
            block = self.pools[0].block_size if self.pools else tokens or 1
            metrics.count_prompt(ticket.owner.holder.tenant, tokens, in_engine, in_store, block)

    def begin_save(self, ticket: Ticket) -> None:
        """Note a save, which purges wait for until every rank has ended it."""
        self._saves.append(ticket.owner)
        self.ledger.begin_save(ticket.owner)

    # The scheduler's check

    def claim(self, space: str, claims: Iterable[tuple[Ticket, Iterable[int]]]) -> bool:
        """Check the blocks that the next step adds to each request. True if all are sound."""
        blocks = self.ledger.spaces[space]
        refused = blocks.claim(claims)
        for ticket, foreign in refused.items():
            self._refuse(ticket, foreign[0], blocks.owner_of(foreign[0]))
            # If the prefix index led here, it would do so again for every retry.
            blocks.condemn(foreign, Cause.VIOLATION)
        return not refused

    def may_copy(self, space: str, source: int, target: int) -> bool:
        """Check a copy into a block that has just been claimed."""
        blocks = self.ledger.spaces[space]
        owner, ticket = blocks.owner_of(source), blocks.author_of(target)
        if ticket and owner is not ticket.owner:
            self._refuse(ticket, source, owner)
        return ticket is not None and owner is ticket.owner

    # Steps

    def plan_step(self, batch: Iterable[Ticket]) -> StepPlan:
        """Close a step that the engine will compute. Every rank must be given the plan."""
        if self.per_boundary:
            # Should a later release go round the turns, requests fail and do not mix.
            for ticket in (batch := list(batch)):
                if ticket.boundary != self.turns.turn:
                    self._refuse(ticket, None, None)
        if self._logs_batches and (digests := sorted({ticket.boundary for ticket in batch})):
            log.debug("batch %d: %s", self.ledger.step, " ".join(digests))
        violations, self._violations = self._violations, []
        self._in_flight.append((self.ledger.step, True, violations))
        return self.ledger.close_step()

    def scrub(self, carry_out: Callable[[StepPlan], None]) -> None:
        """Zero what is due in a step of its own, for an engine that takes no empty steps."""
        if self.ledger.has_work:
            self._in_flight.append((self.ledger.step, False, []))
            carry_out(self.ledger.close_step())
            self._confirm_scrubs()

    def confirm_step(self, computed: Callable[[Ticket], int | None] | None = None) -> None:
        """Confirm the oldest step, and stop each violator in it, before its output is taken.

        `computed` says how many tokens a request had computed before that step, or None if it will
        never use the row that it had. A `TableGuard` also finds ids that a window has left.

        Raises KvsealError if a rank does not confirm.
        """
        step, _, violations = self._in_flight.popleft()
        if findings := self.acks.collect(step):
            violations += self._judge(findings, computed)
        self.acks.judge(step, violated=bool(violations))
        self.ledger.confirm_step()
        if self._in_flight:
            self._confirm_scrubs()
        if violations:
            self._contain(violations, step)

    def _tick(self) -> Status | None:
        self.follow(self.ledger.snapshot)
        self.ledger.expire()
        # Each rank ends its saves in order.
        while self._saves and self._saves_ended < min(self.acks.counts(Count.SAVES)):
            self.ledger.end_save(self._saves.popleft())
            self._saves_ended += 1
        if self._report is None:
            self.ledger.take_tally()
            return None
        return self._report.status(self.staged())

    def _refuse(self, ticket: Ticket, block: int | None, owner: Owner | None) -> None:
        self._violations.append(Violation("scheduler", ticket, block, owner))

    def _confirm_scrubs(self) -> None:
        while self._in_flight and not self._in_flight[0][1]:
            self.acks.collect(self._in_flight.popleft()[0])
            self.ledger.confirm_step()

    def _judge(
        self, findings: list[Finding], computed: Callable[[Ticket], int | None] | None
    ) -> Iterator[Violation]:
        for finding in findings:
            if (ticket := self.ledger.ticket_numbered(finding.ticket)) is None:
                continue
            tokens = computed(ticket) if computed else 0
            if tokens is None or finding.column < self.pools[finding.pool].first_needed(tokens):
                continue
            owner = self.ledger.owner_numbered(finding.owner)
            yield Violation("worker", ticket, finding.block, owner)

    def _contain(self, violations: list[Violation], step: int) -> None:
        """Stop the violators, and whoever hit what they computed: it is indexed beforehand."""
        self.violated = True
        if self._report:
            for violation in violations:
                self._report.violation(violation, step)
        # Nothing of this step reaches the client of a request that has ended meanwhile.
        violators = dict.fromkeys(one.ticket for one in violations if not one.ticket.ended)
        spoiled: defaultdict[str, set[int]] = defaultdict(set)
        for ticket in violators:
            for space, blocks in self._hooks.spoiled_by(ticket).items():
                owner_of = self.ledger.spaces[space].owner_of
                spoiled[space].update(block for block in blocks if owner_of(block) is ticket.owner)
        for space, ledger in self.ledger.spaces.items():
            ledger.condemn(sorted(spoiled[space]), Cause.VIOLATION)
            ledger.wipe_null_block()
        for ticket in violators:
            self.ledger.abandon(ticket, Cause.VIOLATION)
        owners = dict.fromkeys(ticket.owner for ticket in violators)
        peers = [ticket for owner in owners for ticket in self.ledger.tickets_of(owner)]
        self._hooks.stop([t for t in peers if t in violators or self._hooks.holds(t, spoiled)])
