"""A decision in the making. Each concern reads the facts and adds what it wants done."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import CachePurge, PurgeStatus, SecureInferenceDeployment
from kvseal_operator.api.status import Notice, Owed, Retired, Revision, Status
from kvseal_operator.manifests.common import Installation
from kvseal_operator.plan.observed import Observed


@dataclass(frozen=True)
class Obstacle:
    """Why a resource is not ready. A stalled one needs a person; any other needs only time."""

    reason: str
    message: str
    stalled: bool = False


@dataclass(frozen=True)
class Record:
    """Something that happened, for an Event and the audit log. It never names a tenant."""

    reason: str
    message: str
    facts: Object = field(default_factory=dict)
    type: Literal["Normal", "Warning"] = "Normal"


@dataclass(frozen=True)
class PurgeUpdate:
    purge: CachePurge
    status: PurgeStatus
    records: list[Record]


@dataclass
class Plan:
    observed: Observed
    installation: Installation
    now: datetime
    status: Status
    refusal: Obstacle | None = None
    """The API server's answer to the last plan, if it refused a child."""

    children: list[Object] = field(default_factory=list, repr=False)
    deletions: list[Object] = field(default_factory=list)
    nudges: list[str] = field(default_factory=list)
    pod_patches: list[Object] = field(default_factory=list)
    purge_updates: list[PurgeUpdate] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list, repr=False)
    wake: datetime | None = None
    release: bool = False
    """The resource is being deleted, and nothing need hold it back any longer."""

    @property
    def sid(self) -> SecureInferenceDeployment:
        return self.observed.sid

    @property
    def live_revisions(self) -> list[Revision]:
        stable = self.status.stable
        return [found for found in (self.status.revision, stable and stable.revision) if found]

    def report(self, **status: Any) -> None:
        self.status = self.status.but(**status)

    def record(self, reason: str, message: str, **facts: object) -> None:
        self.records.append(Record(reason, message, facts))

    def warn(self, reason: str, message: str, **facts: object) -> None:
        self.records.append(Record(reason, message, facts, "Warning"))

    def notice(self, reason: str, message: str) -> None:
        """Add to `status.warnings`. It goes into no Event or log, so it may name a tenant."""
        self.notices.append(Notice(reason=reason, message=message))

    def wait(self, reason: str, message: str) -> None:
        self.obstacles.append(Obstacle(reason, message))

    def stall(self, reason: str, message: str) -> None:
        self.obstacles.append(Obstacle(reason, message, stalled=True))

    def wake_at(self, moment: datetime) -> None:
        self.wake = min(moment, self.wake or moment)

    def retire(self, revision: Revision) -> None:
        self.report(retired=[*self.status.retired, Retired(id=revision.id, store=revision.store)])

    def owe_purge(self, reason: str, tenant: str | None = None) -> None:
        """Written into status with its cause, so that no crash can come between the two."""
        meta, owed = self.sid.metadata, self.status.owed_purges
        suffix = names.digest(meta.uid, meta.resource_version, len(owed))[:10]
        purge = Owed(name=names.child_name(meta.name, suffix), reason=reason, tenant=tenant)
        self.report(owed_purges=[*owed, purge])
