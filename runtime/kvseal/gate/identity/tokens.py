"""Names in the claims of a signed JWT."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jwt
from aiohttp import web

from kvseal.gate.identity import Identity
from kvseal.gate.identity.credentials import identify, name_in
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
    jwt.MissingRequiredClaimError: "it lacks one of the claims iss and exp",
}


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """An authenticator that verifies the request's JWT, and reads names from its claims."""

    keys: KeySource
    issuer: str
    audience: str
    audience_claim: str = "aud"
    algorithms: Sequence[str]
    tenant_claim: str
    user_claim: str
    agent_claim: str | None

    async def refresh(self) -> None:
        await self.keys.refresh()

    def check(self) -> None:
        self.keys.current()

    async def authenticate(self, request: web.BaseRequest) -> Identity:
        return await identify(request, self._verify)

    async def would_admit(self, identity: Identity) -> bool:
        if identity.key_digest not in self.keys.current().digests.values():
            await self.keys.look_again()
        return identity.key_digest in self.keys.current().digests.values()

    async def has_revoked(self, identity: Identity) -> bool:
        """Never: a token only expires, which ends no request that it has begun."""
        return False

    async def _verify(self, token: str) -> Identity:
        claims, signer = await self._signed_claims(token)
        if (audience := _value(claims, self.audience_claim)) is None:
            raise _invalid(f"it names no audience in the claim {self.audience_claim}")
        if self.audience not in (audience if isinstance(audience, list) else [audience]):
            raise _invalid("it is for another audience")
        if (tenant := _name(claims, self.tenant_claim)) is None:
            raise _invalid(f"it names no tenant in the claim {self.tenant_claim}")
        user, agent = _name(claims, self.user_claim), _name(claims, self.agent_claim)
        return Identity(tenant, user, agent, names_users=True, key_digest=signer)

    async def _signed_claims(self, token: str) -> tuple[dict[str, Any], bytes]:
        """The claims of an unexpired token that the issuer signed, and its key's digest."""
        try:
            unverified = jwt.get_unverified_header(token)
            algorithm, key_id = unverified.get("alg", ""), unverified.get("kid")
            if algorithm not in self.algorithms:
                raise _invalid(f"its algorithm is not {' or '.join(self.algorithms)}")
            if not (keys := self.keys.current()).find(key_id, algorithm):
                await self.keys.look_again()
                keys = self.keys.current()
            if (key := keys.find(key_id, algorithm)) is None:
                raise _invalid("its kid and algorithm name none of the issuer's keys")
            claims = jwt.decode(
                token,
                key,
                algorithms=self.algorithms,
                issuer=self.issuer,
                leeway=CLOCK_ALLOWANCE_SECONDS,
                # PyJWT looks for the audience only in `aud`.
                options={"require": ["iss", "exp"], "verify_aud": False},
            )
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            problem = next((text for kind, text in PROBLEMS.items() if type(error) is kind), None)
            raise _invalid(problem or "it is not a JWT that the issuer signed") from None
        return claims, keys.digests[key]


def _value(claims: dict[str, Any], claim: str) -> object:
    """The value of a claim, which is a JSON Pointer if it starts with /, and otherwise a name."""
    path = [claim]
    if claim.startswith("/"):
        path = [step.replace("~1", "/").replace("~0", "~") for step in claim.split("/")[1:]]
    value: object = claims
    for step in path:
        if isinstance(value, list) and step == "0":
            value = _only_item(value, claim)
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _name(claims: dict[str, Any], claim: str | None) -> str | None:
    """The one name that a claim gives, alone or in a list, if it gives any."""
    if claim is None:
        return None
    if isinstance(value := _value(claims, claim), list):
        value = _only_item(value, claim)
    return name_in(str(value) if type(value) is int else value, f"the token's claim {claim}")


def _only_item(items: list[object], claim: str) -> object:
    """A list's one item. Of several, the first is not taken: issuers promise no order."""
    if len(items) > 1:
        raise _invalid(f"its claim {claim} lists several; ask the issuer for a token with one name")
    return items[0] if items else None


def _invalid(problem: str) -> Refusal:
    return unauthenticated(f"the token is not valid: {problem}")
