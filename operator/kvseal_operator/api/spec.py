"""What a user asks for in a SecureInferenceDeployment."""

import re
from typing import Annotated, Literal

from pydantic import Field

from kvseal.core.policy import Batching, Scope, Scrub
from kvseal_operator.api.engine import Engine, Resources
from kvseal_operator.api.identity import Identity
from kvseal_operator.api.model import ModelSpec
from kvseal_operator.api.names import Object
from kvseal_operator.api.placement import DisruptionBudget, NetworkPolicy, PodTemplate
from kvseal_operator.api.schema import (
    ADDED,
    Count,
    CountOrShare,
    Duration,
    Flag,
    Model,
    ObjectName,
    Rule,
    at_least,
    exactly_one,
    matching,
)

StoreUrl = Annotated[
    str,
    Field(max_length=512),
    matching(r"(redis|valkey)s?(\+sentinel)?://\S+", "must be a redis:// or rediss:// URL"),
    Rule(
        "holds a login; put such a URL in a Secret, and name that in secretName",
        "!self.matches('@|password=')",
        lambda url: not re.search("@|password=", url),
    ),
]
Place = Annotated[
    str,
    Field(max_length=63),
    matching("[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?", "must be a value that a label can have"),
]
Rate = Annotated[
    str,
    Field(max_length=16),
    matching("[1-9][0-9]{0,8}(Ki|Mi|Gi)", "must be bytes a second, such as 200Mi"),
]
Origin = Annotated[
    str,
    Field(max_length=300),
    matching(
        r"\*|[A-Za-z][A-Za-z0-9+.-]*://([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?/?",
        "must be like https://app.example.com, with no path, or *",
    ),
]
FieldName = Annotated[
    str,
    Field(max_length=128),
    matching(
        r"[A-Za-z_][A-Za-z0-9_-]*(\.[A-Za-z_][A-Za-z0-9_-]*)*",
        "must be a field such as new_knob, or messages.weight",
    ),
]
Positive = Annotated[int, Field(strict=True, ge=1, le=2**31 - 1)]


class Store(Model):
    url: StoreUrl | None = None
    """A Redis or Valkey URL without a login."""
    secret_name: ObjectName | None = None
    """A Secret whose entry `url` holds the URL, with its login."""
    max_write_rate: Rate | None = None
    """Bytes a second for each pod, such as `200Mi`. Saves past it are dropped and counted."""

    @property
    def bytes_a_second(self) -> int | None:
        rate = self.max_write_rate
        return int(rate[:-2]) << {"K": 10, "M": 20, "G": 30}[rate[-2]] if rate else None


class Cache(Model):
    enabled: Flag = True
    """The kill switch. The annotation `kvseal.io/cache-disabled` also turns it off."""
    scope: Scope = "Tenant"
    """Who shares a boundary. A request that lacks what its scope needs gets one of its own."""
    ttl: Annotated[Duration, at_least("1s")] = "10m"
    """How long cached state lasts unused."""
    epoch: Annotated[Duration, at_least("1s")] = "15m"
    """How long a conversation keeps one salt. After that, it starts with a cold cache."""
    scrub: Scrub = "Deferred"
    """Whether an unreferenced block stays cached for its owner, or is zeroed at once."""
    batching: Batching = "Shared"
    """Whether boundaries share a step. They never share a block."""
    store: Annotated[Store, exactly_one("url", "secret_name")] | None = None
    """Where sealed KV is kept, for other replicas and after restarts. Unset: engine memory only."""


class Tenant(Model):
    blocked: Flag = False
    """Its requests are refused, and what it has cached is purged."""
    cache: Flag = True
    """The kill switch, for this tenant."""
    scope: Scope | None = None
    """A narrower scope than `cache.scope`. A wider one has no effect."""
    weight: Annotated[Positive, ADDED] = 1
    """Its share of a busy engine's tokens, beside the weights of the other tenants that wait."""
    max_requests: Positive | None = None
    """Its requests in flight on each replica, in place of `gate.maxTenantRequests`."""


class Keys(Model):
    rotate_every: Annotated[Duration, at_least("1m")] = "24h"
    """How often the sealing key is replaced. No pod restarts, and no cache goes cold."""
    secret_name: ObjectName | None = None
    """A Secret with 32 bytes or more in `key`. Keys rotate when it changes, not by the clock."""


class Gate(Model):
    tls_secret_name: ObjectName | None = None
    """A `kubernetes.io/tls` Secret. With it, port 8000 speaks HTTPS."""
    media_hosts: list[ObjectName] = Field(default_factory=list, max_length=64)
    """The hosts from which a request may have the engine fetch media."""
    resources: Resources | None = None
    """The gate's requests and limits."""
    allowed_origins: list[Origin] = Field(default_factory=list, max_length=64)
    """The sites whose pages may call the gate from a browser; `["*"]` is any."""
    pass_fields: list[FieldName] = Field(default_factory=list, max_length=64)
    """Fields of a newer engine to pass on unread. One that would undo a promise stays refused."""
    max_tenant_requests: Positive | None = None
    """A tenant's requests in flight on each replica (2048). More get 429. No pod restarts."""
    routing: Annotated[Literal["Affinity", "None"], ADDED] = "Affinity"
    """`Affinity` serves each conversation where its cache is; `None`, where a request arrives."""

    def chosen(self) -> Object:
        """What the user set, less what pods follow live, which is no cause to replace them."""
        return {k: v for k, v in super().chosen().items() if k != "maxTenantRequests"}


class Rollout(Model):
    max_surge: CountOrShare = 1
    """How many extra pods a rollout may make. With no spare GPU, set 0, and maxUnavailable 1."""
    max_unavailable: CountOrShare = 0
    """How many pods a rollout may take away first."""
    startup_timeout: Annotated[Duration, at_least("10s")] = "30m"
    """How long measuring a model, or starting a pod, may take before the rollout is stalled."""
    drain_timeout: Annotated[Duration, at_least("1s")] = "5m"
    """How long a pod that is being replaced may take to finish its requests."""
    canary: Flag = False
    """Hold a new revision at one pod until it is promoted."""
    dry_run: Annotated[Flag, ADDED] = True
    """Have the engine judge its flags and the model's config in a Job, before any pod starts."""


_CAN_MOVE = Rule(
    "maxSurge and maxUnavailable are both 0, so no pod could be replaced; set one to 1",
    # The section's own default, which is empty, is checked before its fields get theirs.
    "!has(self.maxSurge)"
    " || ![self.maxSurge, self.maxUnavailable].all(n, type(n) == int ? n == 0 : n == '0%')",
    lambda rollout: not {rollout.max_surge, rollout.max_unavailable} <= {0, "0%"},
)


_NAMED = Rule("a tenant's name must not be empty", "!('' in self)", lambda names: "" not in names)


class Spec(Model):
    replicas: Count = 1
    """How many replicas serve. An autoscaler drives it through `/scale`."""
    model: ModelSpec
    """The model, which is measured before any pod serves it."""
    engine: Engine
    """The engine that serves it."""
    identity: Annotated[Identity, exactly_one("api_keys", "jwt", "header")]
    """How a request's tenant is known."""
    tenants: Annotated[dict[str, Tenant], Field(max_length=10_000), _NAMED] = Field(
        default_factory=dict
    )
    """Settings for single tenants, by name. They take effect without a restart."""
    cache: Cache = Field(default_factory=Cache)
    """What is cached, for whom, and for how long."""
    keys: Keys = Field(default_factory=Keys)
    """The keyring, which the operator makes and keeps in a Secret."""
    gate: Gate = Field(default_factory=Gate)
    """The container that stands in front of the engine."""
    region: Place | None = None
    """By default, the region label of the node that measured the model, or else `none`."""
    zone: Place | None = None
    """Pods keep off nodes whose region or zone label says otherwise."""
    pod_template: PodTemplate = Field(default_factory=PodTemplate)
    """The parts of a pod that are yours to set. Jobs get them too."""
    rollout: Annotated[Rollout, _CAN_MOVE] = Field(default_factory=Rollout)
    """How one revision replaces another."""
    network_policy: NetworkPolicy | None = None
    """If set, only the peers that it names can reach the pods."""
    disruption_budget: (
        Annotated[DisruptionBudget, exactly_one("min_available", "max_unavailable")] | None
    ) = None
    """If set, a PodDisruptionBudget."""


USERS_ARE_NAMED = Rule(
    "cache.scope is User, but the identity names no user; use jwt, set "
    "header.userHeader, or use scope Tenant",
    "self.cache.scope != 'User' || has(self.identity.jwt)"
    " || (has(self.identity.header) && has(self.identity.header.userHeader))",
    lambda spec: spec.cache.scope != "User" or spec.identity.names_users,
)
