"""From a request to its boundary, and from there to its salt."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Self

from aiohttp import web

from kvseal.core.boundary import Boundary, Provenance, tenant_label
from kvseal.core.epoch import bucket
from kvseal.core.errors import ConfigError
from kvseal.core.keyring import Keyring
from kvseal.core.pod import Pod
from kvseal.core.policy import Policy, TenantPolicy
from kvseal.core.salt import Salt
from kvseal.gate.identity import Identity
from kvseal.gate.names import joined, narrowing_name
from kvseal.gate.refusal import invalid


@dataclass(frozen=True)
class Caller:
    """Who is asking, as finely as the credential and the headers tell."""

    identity: Identity
    boundary: Boundary

    @classmethod
    def of(cls, request: web.BaseRequest, identity: Identity, provenance: Provenance) -> Self:
        boundary = Boundary(
            **vars(provenance),
            tenant=identity.tenant,
            user=identity.user,
            session=_header(request, "X-Kvseal-Session"),
            # Both count, so a header neither leaves a proven agent's namespace nor enters one.
            agent=joined(identity.realm, identity.agent, _header(request, "X-Kvseal-Agent")),
        )
        return cls(identity, boundary)

    def may_cache(self, own: TenantPolicy) -> bool:
        """Whether this request shares cached state with any other."""
        lacks_user = self.boundary.user is None
        alone = {
            "Tenant": False,
            "User": lacks_user,
            "Session": self.boundary.session is None or (lacks_user and self.identity.names_users),
            "Request": True,
        }[own.scope]
        return own.cache and not alone

    def scoped(self, own: TenantPolicy, narrowing: str | None) -> Boundary:
        """The boundary within which this request shares cached state."""
        boundary = self.boundary
        if not self.may_cache(own):
            return replace(boundary, cache_salt=secrets.token_hex(16))
        # A session is always its user's own, so that nobody joins another's by guessing its name.
        if own.scope == "Tenant" and boundary.session is None and boundary.user is not None:
            boundary = replace(boundary, user=None)
        return replace(boundary, cache_salt=narrowing) if narrowing else boundary


@dataclass(frozen=True)
class Generation:
    """A tenant's generation under one identity key. A purge or a new identity key ends it."""

    tenant: str = field(repr=False)
    identity_key: bytes = field(repr=False)
    number: int

    @classmethod
    def present(cls, tenant: str, ring: Keyring, policy: Policy) -> Self:
        return cls(tenant, ring.identity, policy.for_tenant(tenant).generation)

    def is_over(self, ring: Keyring, policy: Policy) -> bool:
        newest = policy.for_tenant(self.tenant).generation
        return self.number < newest or self.identity_key != ring.identity

    def may_keep(self, pod: Pod) -> bool:
        """Whether what was made under it may stay in memory for a later request."""
        try:
            ring, policy = pod.ring(), pod.policy()
        except ConfigError:
            return False
        own = policy.for_tenant(self.tenant)
        return own.cache and not own.blocked and not self.is_over(ring, policy)


@dataclass(frozen=True, repr=False)
class SignedSalt:
    """A request's salt as the engine gets it, and what it was made under."""

    text: str
    ring: Keyring
    generation: Generation


def salt_of(boundary: Boundary, opening: str, ring: Keyring, policy: Policy, now: float) -> Salt:
    # With the boundary in the phase, the moment at which a cache turns over tells no tenant
    # anything about another's.
    digest = boundary.digest(ring)
    current = bucket(ring, now, policy.epoch, digest, opening)
    generation = policy.for_tenant(boundary.tenant).generation
    return Salt(tenant_label(ring, boundary.tenant), generation, current, digest)


def _header(request: web.BaseRequest, header: str) -> str | None:
    values = request.headers.getall(header, [])
    if len(values) > 1:
        raise invalid(header, "is repeated; send it once")
    return narrowing_name(values[0], header) if values else None
