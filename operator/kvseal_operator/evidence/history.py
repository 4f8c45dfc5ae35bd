"""What happened in a period, and where the log shows that some of it is missing."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import pairwise

from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.evidence.audit_log import AuditLog
from kvseal_operator.evidence.document import Event, Evidence, History
from kvseal_operator.plan.purge import audited

KINDS = {
    "revisions": ("RevisionCreated", "Promoted", "CanaryAbandoned"),
    "rotations": ("KeyRotated", "KeysReplaced", "KeyUnconfirmed"),
    "purges": ("PurgeVerified", "PurgeNothingMatched", "PurgeUnverified"),
    "switches": ("CacheOff", "CacheOffConfirmed", "CacheOn"),
}
# An operator writes a resource's first line, and makes its first key, within about this long.
FIRST_LOOK = timedelta(seconds=5)


def add_history(
    evidence: Evidence,
    log: AuditLog,
    sid: SecureInferenceDeployment | None,
    purges: Sequence[tuple[CachePurge, str | None]],
) -> None:
    """`purges` are those still in the cluster, each with its tenant's label if that is known."""
    logged = {event.name for event in log.events if event.event in KINDS["purges"]}
    unlogged = [_event(*purge) for purge in purges if purge[0].metadata.name not in logged]
    events = sorted([*log.events, *filter(None, unlogged)], key=lambda event: event.time)
    events = [event for event in events if evidence.period.holds(event.time)]
    for gap in _gaps(evidence, log, sid):
        evidence.lacks("history", gap, plain=True)
    if label := evidence.tenant_label:
        if any(event.event == "KeysReplaced" for event in log.events):
            why = "the keyring was replaced, so this tenant's earlier events bear another label"
            evidence.lacks("history", why, plain=True)
        events = [_for_one(e, label) for e in events if e.details.get("tenant", label) == label]
    if log.starts or events:
        kinds = {name: kind for kind, names in KINDS.items() for name in names}
        evidence.history = History(
            **{
                kind: [event for event in events if kinds.get(event.event, "other") == kind]
                for kind in History.model_fields
            }
        )


def _event(purge: CachePurge, label: str | None) -> Event | None:
    if not (purge.status.outcome and purge.status.completed_at):
        return None
    return Event(
        time=purge.status.completed_at,
        event=f"Purge{purge.status.outcome}",
        name=purge.metadata.name,
        message=purge.status.message or "",
        details=audited(purge, purge.status, label),
    )


def _for_one(event: Event, label: str) -> Event:
    tenants = event.details.get("tenants")
    if not isinstance(tenants, dict):
        return event
    own = {label: tenants[label]} if label in tenants else {}
    return event.but(details=event.details | {"tenants": own})


def _gaps(
    evidence: Evidence, log: AuditLog, sid: SecureInferenceDeployment | None
) -> Iterator[str]:
    if not log.starts:
        yield "no line of the operator's log was read; give saved lines with --audit-log"
        return
    if log.unreadable:
        yield f"{log.unreadable} of the audit lines could not be read"
    born = sid.metadata.creation_timestamp if sid else None
    wanted = max(filter(None, (evidence.period.since, born and born + FIRST_LOOK)), default=None)
    if not wanted or log.starts > wanted:
        yield f"the log holds nothing from before {_when(log.starts)}"
    yield from _broken_keys(evidence, log, sid)
    yield from _broken_revisions(evidence, log, sid)


def _broken_keys(
    evidence: Evidence, log: AuditLog, sid: SecureInferenceDeployment | None
) -> Iterator[str]:
    """Each rotation names the key before it, so one that is left out shows."""
    rotations = [event for event in log.events if "keyId" in event.details]
    for before, after in pairwise(rotations):
        linked = after.details.get("previousKeyId") == before.details["keyId"]
        if not linked and _overlaps(evidence, before.time, after.time):
            yield f"a rotation between {_when(before.time)} and {_when(after.time)} has no line"
    if not (sid and (since := sid.status.key_rotated_at) and evidence.period.holds(since)):
        return
    # The first key is made with the resource, and is no rotation.
    origins = (sid.metadata.creation_timestamp, *(event.time for event in log.events[:1]))
    first = any(origin and abs(since - origin) <= FIRST_LOOK for origin in origins)
    if not first and sid.status.key_id not in (event.details["keyId"] for event in rotations):
        yield f"the rotation at {_when(since)} has no line"


def _broken_revisions(
    evidence: Evidence, log: AuditLog, sid: SecureInferenceDeployment | None
) -> Iterator[str]:
    created = [event for event in log.events if event.event == "RevisionCreated"]
    known = [event.details.get("id") for event in created]
    for before, after in pairwise(created):
        replaced = after.details.get("replaces")
        if replaced and replaced not in known and _overlaps(evidence, before.time, after.time):
            yield f"the making of revision {replaced} has no line"
    revision = sid.status.revision if sid else None
    if revision and revision.id not in known and evidence.period.holds(revision.measured_at):
        yield f"the making of revision {revision.id} has no line"


def _overlaps(evidence: Evidence, start: datetime, end: datetime) -> bool:
    period = evidence.period
    return (period.since or end) <= end and start <= (period.until or start)


def _when(moment: datetime) -> str:
    return moment.isoformat(" ", "seconds")
