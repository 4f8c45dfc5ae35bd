"""What a scheduler says of its pools: incidents, its status, and evidence for the self-test."""

import json
import logging
from dataclasses import dataclass
from typing import TypedDict

from kvseal.state import metrics
from kvseal.state.acks import Count, RankAcks
from kvseal.state.ledger import Ledger
from kvseal.state.tickets import Owner, Ticket

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Violation:
    """A request was about to use a block that is not its boundary's."""

    check: str
    ticket: Ticket
    block: int | None
    owner: Owner | None
    """None if the block is nobody's."""


class Status(TypedDict):
    policy: str
    staleCached: int
    staleHeld: int
    staleHeldByTenant: dict[str, int]
    """By tenant label. What the total has beyond these may be anybody's."""
    blocksPurged: int
    blocksPurgedByTenant: dict[str, int]
    fault: str | None


class Evidence(TypedDict):
    """Counts since the start. Each list has one for each rank."""

    settled: bool
    """Whether nothing of the self-test's is left."""
    crowded_out: int
    checks: list[int]
    witnessed: list[int]
    failed_audits: list[int]


class Report:
    """Logs incidents and keeps the first fault, for good: its cause is still in the process."""

    def __init__(self, ledger: Ledger, acks: RankAcks) -> None:
        self._ledger, self._acks = ledger, acks
        self._fault: str | None = None
        self._exported = {Count.AUDITS: 0, Count.FAILED_AUDITS: 0}

    def violation(self, violation: Violation, batch: int) -> None:
        """Report it once for a request, though each check and each step in flight may find it."""
        if violation.ticket.reported:
            return
        violation.ticket.reported = True
        metrics.VIOLATIONS.labels(violation.check).inc()
        incident = {
            "incident": "violation",
            "check": violation.check,
            "batch": batch,
            "request": violation.ticket.request_id,
            "boundary": violation.ticket.boundary,
            "block": violation.block,
            "blockBoundary": violation.owner and violation.owner.holder.salt.boundary_digest,
        }
        log.error("%s", json.dumps(incident))
        reason = f"violation: the {violation.check}'s check stopped a request in batch {batch}"
        self._fault = self._fault or reason

    def status(self, staged: int = 0) -> Status:
        """How far the policy has been carried out. It brings the metrics up to date too."""
        ledger = self._ledger
        metrics.export(ledger)
        metrics.AUDITS.inc(self._new(Count.AUDITS))
        if failed := self._new(Count.FAILED_AUDITS):
            metrics.FAILED_AUDITS.inc(failed)
            log.error("%s", json.dumps({"incident": "audit", "blocks": failed}))
            self._fault = self._fault or "audit: a zeroed block did not read back as zero"
        # A pod that cannot zero must never be taken to have carried out a purge.
        applied = ledger.snapshot.ring and not self._exported[Count.FAILED_AUDITS]
        cached, held = ledger.stale()
        return Status(
            policy=ledger.snapshot.policy.digest if applied else "",
            staleCached=cached,
            staleHeld=held + staged,
            staleHeldByTenant=ledger.stale_held_by_tenant(),
            blocksPurged=ledger.blocks_purged,
            blocksPurgedByTenant=dict(ledger.blocks_purged_by_tenant),
            fault=self._fault,
        )

    def evidence(self) -> Evidence:
        return Evidence(
            settled=not self._ledger.has_reserved,
            crowded_out=sum(one.reserved_crowded_out for one in self._ledger.spaces.values()),
            checks=self._acks.counts(Count.CHECKS),
            witnessed=self._acks.counts(Count.WITNESSED),
            failed_audits=self._acks.counts(Count.FAILED_AUDITS),
        )

    def _new(self, what: Count) -> int:
        before, self._exported[what] = self._exported[what], sum(self._acks.counts(what))
        return self._exported[what] - before
