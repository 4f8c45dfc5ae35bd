"""The settings that change while a pod runs.

The file is a JSON object with `version` and the fields of `Policy`, and each of its `tenants` has
those of `TenantPolicy`. Only `version` is required. Numbers are whole and below 2**63, and times
are in seconds. A reader refuses another version, a field given twice, and a field that it lacks.

Pods report a policy by its digest, hex(SHA-256(canonical form)[:8]). The canonical form has
`version`, `ttl`, `epoch` and `generation`, and each other field that is not at its default, in
tenants too. It is written as by `json.dumps(..., sort_keys=True)`: keys are sorted by code point,
the separators are ", " and ": ", and characters past "~" are escaped in lower-case hex.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, Self, TypeVar, get_args

from kvseal.core.boundary import tenant_label
from kvseal.core.encoding import unambiguous
from kvseal.core.errors import ConfigError
from kvseal.core.keyring import Keyring

VERSION = 1
# From the widest to the narrowest.
Scope = Literal["Tenant", "User", "Session", "Request"]
Scrub = Literal["Deferred", "Immediate"]
Batching = Literal["Shared", "PerBoundary"]
T = TypeVar("T", "Policy", "TenantPolicy")


@dataclass(frozen=True, kw_only=True)
class TenantPolicy:
    blocked: bool = False
    cache: bool = True
    scope: Scope = "Tenant"
    generation: int = 0
    weight: int = 1
    """Its share of a busy engine, beside the weights of the other tenants that are waiting."""
    max_requests: int | None = None
    """Its requests in flight on each replica."""

    def __post_init__(self) -> None:
        _require_one_of("blocked", self.blocked, (True, False))
        _require_one_of("cache", self.cache, (True, False))
        _require_one_of("scope", self.scope, get_args(Scope))
        _require_whole("generation", self.generation, least=0)
        _require_whole("weight", self.weight, least=1)
        if self.max_requests is not None:
            _require_whole("max_requests", self.max_requests, least=1)


@dataclass(frozen=True, kw_only=True)
class Policy:
    ttl: int = 600
    epoch: int = 900
    generation: int = 0
    enabled: bool = True
    scope: Scope = "Tenant"
    scrub: Scrub = "Deferred"
    batching: Batching = "Shared"
    max_write_rate: int | None = None
    """Bytes a second, for each pod."""
    max_tenant_requests: int | None = None
    """The `max_requests` of each tenant that has none of its own."""
    # By name, not by label: labels change with the identity key, which is in another file.
    tenants: Mapping[str, TenantPolicy] = field(default_factory=dict, repr=False)
    # What holds for each of `tenants`, and under None for all others.
    _by_name: dict[str | None, TenantPolicy] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    # The same for each identity key. Not a cached_property, whose lock a fork can leave held.
    _by_label: dict[bytes, dict[str | None, TenantPolicy]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        _require_whole("ttl", self.ttl, least=1)
        _require_whole("epoch", self.epoch, least=1)
        _require_whole("generation", self.generation, least=0)
        if self.max_write_rate is not None:
            _require_whole("max_write_rate", self.max_write_rate, least=1)
        if self.max_tenant_requests is not None:
            _require_whole("max_tenant_requests", self.max_tenant_requests, least=1)
        _require_one_of("enabled", self.enabled, (True, False))
        _require_one_of("scope", self.scope, get_args(Scope))
        _require_one_of("scrub", self.scrub, get_args(Scrub))
        _require_one_of("batching", self.batching, get_args(Batching))
        if not all(isinstance(name, str) and name for name in self.tenants):
            raise ConfigError("each of the policy's tenants must have a name")

    def for_tenant(self, name: str) -> TenantPolicy:
        """What holds for one tenant. Its own cache settings can only tighten everyone's."""
        key = name if name in self.tenants else None
        if key not in self._by_name:
            self._by_name[key] = self._applied(self.tenants.get(name, TenantPolicy()))
        return self._by_name[key]

    def for_label(self, ring: Keyring, label: str) -> TenantPolicy:
        """The same, for an engine, which knows a tenant by its label alone."""
        if (rules := self._by_label.get(ring.identity)) is None:
            rules = {tenant_label(ring, name): self.for_tenant(name) for name in self.tenants}
            rules[None] = self._applied(TenantPolicy())
            self._by_label[ring.identity] = rules
        return rules.get(label) or rules[None]

    def _applied(self, own: TenantPolicy) -> TenantPolicy:
        return TenantPolicy(
            blocked=own.blocked,
            cache=own.cache and self.enabled,
            scope=max(own.scope, self.scope, key=get_args(Scope).index),
            generation=max(own.generation, self.generation),
            weight=own.weight,
            max_requests=own.max_requests or self.max_tenant_requests,
        )

    def dumps(self) -> bytes:
        # Settings at their defaults are left out, so a pod on an older runtime reads the policy
        # until a setting that it lacks is really used.
        document = {"version": VERSION, "ttl": self.ttl, "epoch": self.epoch}
        document |= {"generation": self.generation, **_changed(self, Policy())}
        if self.tenants:
            own = {name: _changed(one, TenantPolicy()) for name, one in self.tenants.items()}
            return json.dumps(document | {"tenants": own}, sort_keys=True).encode()
        return json.dumps(document, sort_keys=True).encode()

    @classmethod
    def loads(cls, data: bytes) -> Self:
        try:
            document = json.loads(data, object_pairs_hook=unambiguous)
        except ConfigError:
            raise
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise ConfigError(f"the policy is not JSON at {where}") from None
        except (ValueError, RecursionError):
            raise ConfigError("the policy is not JSON") from None
        version = document.pop("version", None) if isinstance(document, dict) else None
        if type(version) is not int or version != VERSION:
            raise ConfigError(f"the policy is not an object of version {VERSION}")
        tenants = document.pop("tenants", {})
        if not isinstance(tenants, dict):
            raise ConfigError("the policy's tenants must be an object")
        own = {name: TenantPolicy(**_known(TenantPolicy, one)) for name, one in tenants.items()}
        return cls(**_known(Policy, document), tenants=own)

    @cached_property
    def digest(self) -> str:
        """What a pod reports, so that the operator can tell which policy is in force."""
        return hashlib.sha256(self.dumps()).hexdigest()[:16]


def _changed(settings: T, defaults: T) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in _names(type(settings))}
    return {name: value for name, value in values.items() if value != getattr(defaults, name)}


def _names(kind: type[T]) -> set[str]:
    return {spec.name for spec in fields(kind) if spec.init}


def _known(kind: type[T], document: object) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ConfigError("each of the policy's tenants must be an object")
    # A setting that this runtime does not know is one that it would not enforce.
    if unknown := sorted(document.keys() - _names(kind)):
        raise ConfigError(f"the policy has settings that this runtime lacks: {unknown}")
    return document


def _require_whole(name: str, value: object, *, least: int) -> None:
    if type(value) is not int or not least <= value < 2**63:
        raise ConfigError(f"the policy's {name} must be a whole number, {least} or more")


def _require_one_of(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if type(value) is not type(allowed[0]) or value not in allowed:
        raise ConfigError(f"the policy's {name} must be one of {json.dumps(allowed)}")
