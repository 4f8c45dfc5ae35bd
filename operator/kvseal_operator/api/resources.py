"""The two resources."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import AwareDatetime, Field

from kvseal_operator.api.names import Object
from kvseal_operator.api.schema import (
    Flag,
    Metadata,
    Model,
    ObjectName,
    Rule,
    Text,
    exactly_one,
    matching,
)
from kvseal_operator.api.spec import USERS_ARE_NAMED, Spec
from kvseal_operator.api.status import Condition, Outcome, Report, Status


class Resource(Model):
    plural: ClassVar[str]

    api_version: Literal["kvseal.io/v1alpha1"] = "kvseal.io/v1alpha1"
    metadata: Metadata

    def reference(self) -> Object:
        return {
            "apiVersion": self.api_version,
            "kind": type(self).__name__,
            "name": self.metadata.name,
            "uid": self.metadata.uid,
        }


class SecureInferenceDeployment(Resource):
    """An LLM server whose KV cache is safe to share between tenants."""

    plural: ClassVar[str] = "secureinferencedeployments"

    kind: Literal["SecureInferenceDeployment"] = "SecureInferenceDeployment"
    spec: Annotated[Spec, USERS_ARE_NAMED]
    status: Status = Field(default_factory=Status)

    @classmethod
    def without_spec(cls, found: Object) -> Self:
        """Enough of a resource whose spec does not parse to say so in its status."""
        metadata = Metadata.model_validate(found["metadata"])
        status = Status.model_validate(found["status"])
        return cls.model_construct(metadata=metadata, status=status)  # type: ignore[call-arg,return-value]


RevisionId = Annotated[
    str,
    Field(max_length=64),
    matching("[0-9a-f]{16}", "must be a revision's id, as in status.revision.id"),
]


class PurgeSpec(Model):
    target: ObjectName
    """The SecureInferenceDeployment, in this namespace."""
    reason: str = Field(min_length=1, max_length=1024)
    """Why, for the audit log."""
    revision: RevisionId | None = None
    """One revision's state."""
    tenant: Text | None = None
    """One tenant's state, by its name."""
    all: Annotated[Flag, Rule("must be true, or left out", "self", bool)] | None = None
    """Everything."""


class Drain(Report):
    started_at: AwareDatetime
    zeroed_before: dict[str, int] = Field(default_factory=dict)
    """Each pod's count of its target's purged blocks when the purge started."""
    ended: bool = False
    unconfirmed_pods: list[str] = Field(default_factory=list)


class PurgeStatus(Report):
    observed_generation: int = -1
    conditions: list[Condition] = Field(default_factory=list)
    """Stalled if it is Unverified, or if a name that a person gave matched nothing."""
    outcome: Outcome | None = None
    """Verified or NothingMatched if a rescan found no entry left. Otherwise, Unverified."""
    message: str | None = None
    """What it is waiting for, or why it ended as it did."""
    generation: int | None = None
    """The generation that this purge raised. What is older is deleted."""
    drain: Drain | None = None
    """The wait for pods to finish older work."""
    entries_deleted: int = 0
    """From the store."""
    blocks_zeroed: int = 0
    """In the memory of engines, as they ran or as they stopped. Each pod's part counts as one."""
    pods_confirmed: int = 0
    """How many pods confirmed that they hold nothing older."""
    completed_at: AwareDatetime | None = None

    @property
    def failing(self) -> bool:
        return any(condition.reason == "Retrying" for condition in self.conditions)


class CachePurge(Resource):
    """A request to delete cached state, and the record of how that went."""

    plural: ClassVar[str] = "cachepurges"

    kind: Literal["CachePurge"] = "CachePurge"
    spec: Annotated[
        PurgeSpec,
        exactly_one("revision", "tenant", "all"),
        Rule("a CachePurge cannot be changed; create another", "self == oldSelf", lambda _: True),
    ]
    status: PurgeStatus = Field(default_factory=PurgeStatus)
