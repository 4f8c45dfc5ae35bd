"""Who is asking. Each kind of credential has a module here."""

from dataclasses import dataclass, field
from typing import Protocol

from aiohttp import web

from kvseal.gate.names import MAX_NAME
from kvseal.gate.refusal import unauthenticated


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
    """Of the tenant's own API key, if that is what proved it."""


class Authenticator(Protocol):
    async def refresh(self) -> None:
        """Read again what credentials are checked against. Called about once a second."""

    def check(self) -> None:
        """Raise ConfigError if there is no way to check a credential."""

    async def authenticate(self, request: web.BaseRequest) -> Identity:
        """Raise a Refusal unless the request proves exactly one identity."""

    async def has_revoked(self, identity: Identity) -> bool:
        """Whether the requests that an identity has begun must end."""


def credential(request: web.BaseRequest) -> str:
    """The one key or token, from where OpenAI's clients put it or where Anthropic's do."""
    given = set()
    if (authorization := single_header(request, "Authorization")) is not None:
        match authorization.split():
            case [scheme, token] if scheme.lower() == "bearer":
                given.add(token)
            case _:
                raise unauthenticated("the Authorization header must be 'Bearer KEY'")
    if (key := single_header(request, "X-Api-Key")) is not None:
        given.add(key)
    if len(given) > 1:
        raise unauthenticated("the Authorization and X-Api-Key headers disagree; send one")
    if not (token := next(iter(given), "")) or not token.isascii():
        raise unauthenticated("no API key was given; send the header 'Authorization: Bearer KEY'")
    return token


def single_header(request: web.BaseRequest, header: str) -> str | None:
    values = request.headers.getall(header, [])
    if len(values) > 1:
        raise unauthenticated(f"the {header} header is repeated; send it once")
    return values[0] if values else None


def name_in(value: object, source: str) -> str | None:
    """A name, if one was given. A blank one is a lookup that failed, and would pool strangers."""
    if value is None or (isinstance(value, str) and value.strip() and len(value) <= MAX_NAME):
        return value
    raise unauthenticated(f"{source} must be one name of 1 to {MAX_NAME} characters")
