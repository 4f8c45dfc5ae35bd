"""A report, as its JSON has it. A section with no evidence is null, and a list says why."""

from datetime import datetime
from typing import Literal

from pydantic import AwareDatetime, ConfigDict, Field

from kvseal.probe import Result
from kvseal_operator.api.names import Object
from kvseal_operator.api.status import Report, Revision

Section = Literal["provenance", "keys", "lifetimes", "pods", "history", "rejects", "store", "probe"]


class Gap(Report):
    section: Section
    why: str
    plain: bool = Field(default=False, exclude=True)
    """Whether `why` is known to quote nothing of the platform's, so that a tenant may read it."""


class Period(Report):
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None

    def holds(self, moment: datetime) -> bool:
        return (self.since or moment) <= moment and (not self.until or moment < self.until)


class Adapter(Report):
    name: str
    weights_sha256: str


class Draft(Report):
    weights_sha256: str


class Provenance(Report):
    """A revision as a tenant may see it: what runs, and not where it is kept."""

    id: str
    model: str
    commit: str | None
    weights_sha256: str
    tokenizer_sha256: str
    adapters: list[Adapter]
    draft: Draft | None = None
    engine: str
    image_digest: str
    region: str
    zone: str | None
    measured_at: AwareDatetime


class Keys(Report):
    key_id: str
    in_use_since: AwareDatetime
    keyring_id: str | None
    rotation: str
    derivation: list[str]
    validation: list[str]


class Lifetimes(Report):
    ttl_seconds: int
    epoch_seconds: int
    scope: str
    scrub: str
    batching: str
    generation: int | None
    caching: bool
    policy: str | None


class Pod(Report):
    name: str
    revision: str | None
    runtime: str | None
    started_at: AwareDatetime
    key_id: str | None = None
    follows_policy: bool | None = None
    fault: str | None = None
    worker_of: str | None = None
    """For a further pod of a replica, its leader, which answers and counts for it."""


class Counts(Report):
    """One pod's, since its engine started."""

    pod: str
    rejects: dict[str, int]
    violations: int
    self_tests_passed: int
    self_tests_failed: int


class StoreScan(Report):
    entries: int
    longest_ttl_seconds: float
    above_ttl: int
    without_ttl: int
    revisions: dict[str, int]


class Event(Report):
    time: AwareDatetime
    event: str
    name: str
    message: str
    details: Object


class History(Report):
    revisions: list[Event]
    rotations: list[Event]
    purges: list[Event]
    switches: list[Event]
    other: list[Event]


class Erasure(Report):
    """Whether the cached data of a tenant that has left is gone."""

    gone: bool
    verdict: str
    purged_at: AwareDatetime | None = None


class Evidence(Report):
    model_config = ConfigDict(frozen=False)

    format: Literal["kvseal-report"] = "kvseal-report"
    version: Literal[1] = 1
    namespace: str
    name: str
    made_at: AwareDatetime
    period: Period
    tenant_label: str | None
    erasure: Erasure | None = None
    findings: list[str] = Field(default_factory=list)
    missing: list[Gap] = Field(default_factory=list)
    not_needed: dict[Section, str] = Field(default_factory=dict)
    """The sections that have nothing to show, and lack nothing, each with the reason."""

    provenance: list[Revision] | list[Provenance] | None = None
    keys: Keys | None = None
    lifetimes: Lifetimes | None = None
    pods: list[Pod] | None = None
    history: History | None = None
    rejects: list[Counts] | None = None
    store: StoreScan | None = None
    probe: Result | None = None

    def lacks(self, section: Section, why: str, *, plain: bool = False) -> None:
        self.missing.append(Gap(section=section, why=why, plain=plain))
