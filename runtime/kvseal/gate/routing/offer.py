"""What gates say to one another before a request moves.

Gates speak HTTP/1.1 over their mutual TLS. Each request has FLEET. A ready gate of the same fleet
answers with LOAD, and any other answer means that it is no sibling.

    fleet = hex(SHA-256(encode(1, model, weights, tokenizer, revision, region, zone))[:16])

    heartbeat   GET /kvseal/load
    offer       The head of a chunked POST to the client's route, with OFFER, and the client's
                request id, traceparent and X-Kvseal-Resumable.
    acceptance  100 Continue. The client's body follows, and its last chunk lets the request run.
                Any other status declines the offer, and an empty body follows.
    reply       What the client gets, unless it has DECLINED. Then the next replica is asked.

OFFER is the base64 of a JSON object in UTF-8, as `Offer.dumps` writes it. Its `key_digest`, by
which a revocation is noticed, is the SHA-256 of the tenant's or the gateway's API key, or of the
issuer's public key as a DER SubjectPublicKeyInfo. A gate declines an offer whose `identity` or
`claim` has a field that it does not know. A caller whose names come to over about 5 KiB is served
where it arrived.

Only the replicas' port reads these headers, and only a holder of the keyring gets in there.
"""

import base64
import hashlib
import json
from dataclasses import dataclass
from typing import Self

from kvseal.core.boundary import Boundary, Provenance
from kvseal.core.encoding import encode
from kvseal.gate.identity import Identity
from kvseal.gate.refusal import unavailable
from kvseal.gate.salting import Caller

VERSION = 1
HEARTBEAT = "/kvseal/load"
FLEET, OFFER = "X-Kvseal-Fleet", "X-Kvseal-Offer"
# In a reply: the replica's requests in flight, and the code of a refusal that ran nothing.
LOAD, DECLINED = "X-Kvseal-Load", "X-Kvseal-Declined"


def fleet_of(provenance: Provenance) -> str:
    """What two gates must have in common to serve each other's requests."""
    return hashlib.sha256(encode(VERSION, *vars(provenance).values())).hexdigest()[:32]


@dataclass(frozen=True, repr=False)
class Claim:
    """On what terms a request asks a replica for room."""

    key: bytes | None = None
    """Its conversation's key. None if it has no cache to gain from."""
    home: bool = False
    mean: float | None = None
    """The fleet's mean load, as the asking gate knows it. None asks for room at any load."""


@dataclass(frozen=True, repr=False)
class Offer:
    """A request's caller, as the gate that checked the credential vouches for it, and its claim."""

    caller: Caller
    claim: Claim

    def dumps(self) -> str:
        identity, boundary, claim = self.caller.identity, self.caller.boundary, self.claim
        document = {
            "identity": vars(identity) | {"key_digest": identity.key_digest.hex()},
            "session": boundary.session,
            "agent": boundary.agent,
            "claim": vars(claim) | {"key": claim.key and claim.key.hex()},
        }
        # Not JSON's own escapes, in which two halves of a surrogate pair would become another name.
        data = json.dumps(document, ensure_ascii=False).encode("utf-8", "surrogatepass")
        return base64.b64encode(data).decode()

    @classmethod
    def loads(cls, text: str, provenance: Provenance) -> Self:
        try:
            document = json.loads(base64.b64decode(text).decode("utf-8", "surrogatepass"))
            proved, claim = document["identity"], document["claim"]
            identity = Identity(**proved | {"key_digest": bytes.fromhex(proved["key_digest"])})
            boundary = Boundary(
                **vars(provenance),
                tenant=identity.tenant,
                user=identity.user,
                session=document["session"],
                agent=document["agent"],
            )
            key = claim["key"] and bytes.fromhex(claim["key"])
            return cls(Caller(identity, boundary), Claim(**claim | {"key": key}))
        except (ValueError, KeyError, TypeError):
            # As from a newer gate, with a field that this one would not enforce.
            raise unavailable("offer_unread", "this gate cannot read the offer") from None
