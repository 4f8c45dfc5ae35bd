"""Who is asking. Each kind of credential has a module here."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # the operator reads key files, and has no use for a web server
    from aiohttp import web


@dataclass(frozen=True)
class Identity:
    """What a credential proved."""

    tenant: str = field(repr=False)
    user: str | None = field(default=None, repr=False)
    agent: str | None = field(default=None, repr=False)
    names_users: bool = False
    """Whether this kind of credential tells users apart, even if this one names none."""
    realm: str | None = None
    """The settings that it was proved under. Under others, the same name may be a stranger's."""
    key_digest: bytes = field(default=b"", repr=False)
    """Of the key that proved it: the tenant's, the gateway's, or the issuer's public one."""


class Authenticator(Protocol):
    """One kind of identity."""

    async def refresh(self) -> None:
        """Read again what credentials are checked against. Called about once a second."""

    def check(self) -> None:
        """Raise ConfigError if there is no way to check a credential."""

    async def authenticate(self, request: "web.BaseRequest") -> Identity:
        """Raise a Refusal unless the request proves exactly one identity."""

    async def would_admit(self, identity: Identity) -> bool:
        """Whether the key by which a sibling proved an identity would prove it here."""

    async def has_revoked(self, identity: Identity) -> bool:
        """Whether the requests that an identity has begun must end."""
