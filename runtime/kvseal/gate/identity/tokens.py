"""Names in the claims of a signed JWT."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jwt
from aiohttp import web

from kvseal.gate.identity import Identity, credential, name_in
from kvseal.gate.identity.jwks import KeySource
from kvseal.gate.refusal import Refusal, unauthenticated

# No HMAC: whoever could check such a token could also make one.
ALGORITHMS = (
    *("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    *("ES256", "ES384", "ES512", "EdDSA"),
)
USUAL_ALGORITHMS = ("RS256", "ES256")
CLOCK_ALLOWANCE_SECONDS = 30

# PyJWT's own messages can quote the token.
PROBLEMS = {
    jwt.ExpiredSignatureError: "it has expired",
    jwt.ImmatureSignatureError: "it is not valid yet",
    jwt.InvalidIssuerError: "it is from another issuer",
    jwt.InvalidAudienceError: "it is for another audience",
    jwt.MissingRequiredClaimError: "it lacks one of the claims iss, aud and exp",
}


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """An authenticator that verifies the request's JWT, and reads names from its claims."""

    keys: KeySource
    issuer: str
    audience: str
    algorithms: Sequence[str]
    tenant_claim: str
    user_claim: str
    agent_claim: str | None

    async def refresh(self) -> None:
        await self.keys.refresh()

    def check(self) -> None:
        self.keys.current()

    async def authenticate(self, request: web.BaseRequest) -> Identity:
        claims = await self._verified(credential(request))
        if (tenant := _claim(claims, self.tenant_claim)) is None:
            raise _invalid(f"it names no tenant in the claim {self.tenant_claim}")
        user, agent = _claim(claims, self.user_claim), _claim(claims, self.agent_claim)
        return Identity(tenant, user, agent, names_users=True)

    async def has_revoked(self, identity: Identity) -> bool:
        """Never: a token only expires, which ends no request that it has begun."""
        return False

    async def _verified(self, token: str) -> dict[str, Any]:
        try:
            unverified = jwt.get_unverified_header(token)
            algorithm, key_id = unverified.get("alg", ""), unverified.get("kid")
            if algorithm not in self.algorithms:
                raise _invalid(f"its algorithm is not {' or '.join(self.algorithms)}")
            if (key := self.keys.current().find(key_id, algorithm)) is None:
                await self.keys.look_again()
                key = self.keys.current().find(key_id, algorithm)
            if key is None:
                raise _invalid("its kid and algorithm name none of the issuer's keys")
            return jwt.decode(
                token,
                key,
                algorithms=self.algorithms,
                issuer=self.issuer,
                audience=self.audience,
                leeway=CLOCK_ALLOWANCE_SECONDS,
                options={"require": ["iss", "aud", "exp"]},
            )
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            problem = next((text for kind, text in PROBLEMS.items() if type(error) is kind), None)
            raise _invalid(problem or "it is not a JWT that the issuer signed") from None


def _claim(claims: dict[str, Any], claim: str | None) -> str | None:
    """`claim` is a name, which may hold dots and slashes, or a JSON Pointer if it starts with /."""
    if claim is None:
        return None
    path = [claim]
    if claim.startswith("/"):
        path = [step.replace("~1", "/").replace("~0", "~") for step in claim.split("/")[1:]]
    value: object = claims
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    return name_in(str(value) if type(value) is int else value, f"the token's claim {claim}")


def _invalid(problem: str) -> Refusal:
    return unauthenticated(f"the token is not valid: {problem}")
