"""Who cached state belongs to, and what made it.

Each field is a string that is not empty. Those with a default may be absent.

    label    = hash(K("tenant-label"), tenant)[:8]
    boundary = hash(K("boundary"), tenant, user, session, agent, cache_salt,
                    model, weights, tokenizer, revision, region, zone)[:16]
"""

from dataclasses import dataclass, field, fields

from kvseal.core.encoding import keyed_hash
from kvseal.core.errors import ConfigError
from kvseal.core.keyring import Keyring

LABEL_BYTES = 8
DIGEST_BYTES = 16


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What made a piece of cached state, and where."""

    model: str
    weights: str
    tokenizer: str
    revision: str
    region: str
    zone: str | None = None


@dataclass(frozen=True, kw_only=True)
class Boundary(Provenance):
    """State made under one boundary is never reused under another. Its repr names nobody."""

    tenant: str = field(repr=False)
    user: str | None = field(default=None, repr=False)
    session: str | None = field(default=None, repr=False)
    agent: str | None = field(default=None, repr=False)
    cache_salt: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            omitted = value is None and spec.default is None
            # An empty name is usually a lookup that failed, and would pool everyone it failed for.
            if not omitted and not (isinstance(value, str) and value):
                raise ConfigError(f"a boundary's {spec.name} must be a string that is not empty")

    def digest(self, ring: Keyring) -> str:
        return keyed_hash(
            ring.identity_key("boundary"),
            *(self.tenant, self.user, self.session, self.agent, self.cache_salt),
            *(self.model, self.weights, self.tokenizer, self.revision, self.region, self.zone),
        )[:DIGEST_BYTES].hex()


def tenant_label(ring: Keyring, tenant: str) -> str:
    """What stands for a tenant in store keys, metrics and logs."""
    if not isinstance(tenant, str) or not tenant:
        raise ConfigError("a tenant's name must be a string that is not empty")
    return keyed_hash(ring.identity_key("tenant-label"), tenant)[:LABEL_BYTES].hex()
