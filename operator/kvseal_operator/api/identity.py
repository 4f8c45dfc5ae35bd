"""`spec.identity`: how a request's tenant is known."""

from typing import Annotated, Literal

from pydantic import Field

from kvseal_operator.api.schema import Model, ObjectName, Text, exactly_one, matching

HeaderName = Annotated[
    str, Field(max_length=128), matching("[A-Za-z0-9][A-Za-z0-9_-]*", "must be a header's name")
]
Algorithm = Literal[
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
]


class ApiKeys(Model):
    secret_name: ObjectName
    """A Secret with an entry for each tenant: its keys, or their `sha256:` digests, one a line."""


class Jwt(Model):
    issuer: Text
    """What a token's `iss` must be."""
    audience: Text
    """What a token's `aud` must hold."""
    audience_claim: Text | None = None
    """The claim, or a JSON Pointer, to read in place of `aud`. Cognito needs `client_id`."""
    jwks_url: (
        Annotated[str, Field(max_length=512), matching(r"https://\S+", "must be an https URL")]
        | None
    ) = None
    """Where the issuer publishes its keys."""
    jwks_secret_name: ObjectName | None = None
    """A Secret whose entry `jwks.json` holds the issuer's keys."""
    algorithms: list[Algorithm] = Field(default_factory=list, max_length=10)
    """The signatures that are accepted. By default, RS256 and ES256."""
    tenant_claim: Text | None = None
    """The claim that names the tenant, or a JSON Pointer to it. By default, `sub`."""
    user_claim: Text | None = None
    """The claim that names the user. By default, `sub`."""
    agent_claim: Text | None = None
    """The claim that names the agent."""


class Header(Model):
    tenant_header: HeaderName
    """The header in which a gateway names the tenant."""
    user_header: HeaderName | None = None
    """The header in which it names the user."""
    agent_header: HeaderName | None = None
    """The header in which it names the agent."""
    secret_name: ObjectName
    """A Secret whose entry `keys` holds the gateway's bearer tokens, or their digests."""


class Identity(Model):
    api_keys: ApiKeys | None = None
    """Each request's key names its tenant."""
    jwt: Annotated[Jwt, exactly_one("jwks_url", "jwks_secret_name")] | None = None
    """Each request carries a signed token."""
    header: Header | None = None
    """A gateway, which proves itself with its own key, names the tenant in a header."""

    @property
    def secret_name(self) -> str | None:
        if self.jwt:
            return self.jwt.jwks_secret_name
        return next(kind.secret_name for kind in (self.api_keys, self.header) if kind)

    @property
    def names_users(self) -> bool:
        return bool(self.jwt or (self.header and self.header.user_header))
