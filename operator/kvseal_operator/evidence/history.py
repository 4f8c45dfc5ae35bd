"""What happened in a period, and where the log shows that some of it is missing."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import pairwise

from kvseal.core.address import LABEL
from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.evidence.audit_log import AuditLog
from kvseal_operator.evidence.document import Event, Evidence, History
from kvseal_operator.plan.purge import audited

KINDS = {
    "revisions": ("RevisionCreated", "Promoted", "CanaryAbandoned", "RolloutReverted"),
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
) -> list[Event]:
    """Add the period's events, and return the purges of all time. For a tenant, only its own.

    `purges` are those still in the cluster, each with the report's label if it is that tenant's.
    """
    lines = _lines_of([purge for purge, _ in purges], log)
    unlogged = [_event(*purge) for purge in purges if purge[0].metadata.name not in lines]
    ever = sorted([*log.events, *filter(None, unlogged)], key=lambda event: event.time)
    for gap in _gaps(evidence, log, sid):
        evidence.lacks("history", gap, plain=True)
    if label := evidence.tenant_label:
        # A new keyring gives new labels. A CachePurge has the name, and its line the old label.
        own = [lines.get(purge.metadata.name) for purge, its_label in purges if its_label]
        former = {str(line.details.get("tenant")) for line in filter(None, own)}
        labels = {label, *filter(LABEL.fullmatch, former)}
        if len(labels) <= sum(event.event == "KeysReplaced" for event in log.events):
            why = "the keyring was replaced, so some of this tenant's events may bear another label"
            evidence.lacks("history", why, plain=True)
        ever = list(filter(None, (_for_one(event, label, labels) for event in ever)))
    events = [event for event in ever if evidence.period.holds(event.time)]
    if log.starts or events:
        kinds = {name: kind for kind, names in KINDS.items() for name in names}
        evidence.history = History(
            **{
                kind: [event for event in events if kinds.get(event.event, "other") == kind]
                for kind in History.model_fields
            }
        )
    return [event for event in ever if event.event in KINDS["purges"]]


def _lines_of(purges: Sequence[CachePurge], log: AuditLog) -> dict[str, Event]:
    """Each purge's line, by its name. An earlier purge of that name had another generation."""
    ended = {purge.metadata.name: purge.status for purge in purges if purge.status.outcome}
    return {
        event.name: event
        for event in log.events
        if (status := ended.get(event.name))
        and event.event == f"Purge{status.outcome}"
        and event.details.get("generation") == status.generation
    }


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


def _for_one(event: Event, label: str, labels: Collection[str]) -> Event | None:
    """What an event says of the tenant that has had these labels, under its present one."""
    details = dict(event.details)
    if "tenant" in details:
        if str(details["tenant"]) not in labels:
            return None
        details["tenant"] = label
    if isinstance(tenants := details.get("tenants"), dict):
        own = [tenants[known] for known in labels if known in tenants]
        details["tenants"] = {label: own[0]} if own else {}
    return event.but(details=details)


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
