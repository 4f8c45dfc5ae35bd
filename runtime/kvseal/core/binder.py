"""The binder: a signed place in a stream, which only the stream's own caller can resume from.

It is base64url, without padding, of a JSON object followed by the first 16 bytes of the object's
HMAC. The key is derive(secret, "binder"), of the keyring's secret whose id is `k`.

    v, k        the version, 1, and that id
    t, b, s     the tenant's label; digests of the caller's boundary, and of the session or null
    m, w, d, r  the model's name, the weights' hash, the revision and the region
    id          the stream, which holds the replica's address, sealed with AES-SIV
    n           how many events the client has
    exp         the expiry, in Unix time: the grace and 15 minutes after the event was sent
"""

import base64
import functools
import hmac
import json
from dataclasses import dataclass
from typing import Any, Literal, Self

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from kvseal.core.boundary import DIGEST_BYTES, Boundary, tenant_label
from kvseal.core.encoding import keyed_hash
from kvseal.core.errors import KvsealError
from kvseal.core.keyring import Key, Keyring, derive

VERSION = 1
TAG_BYTES = 16
MAX_LENGTH = 4096
Reason = Literal["malformed", "key", "forged", "expired", "provenance", "caller"]
# Each field's name in the JSON.
NAMES = {
    "tenant_label": "t",
    "model": "m",
    "weights": "w",
    "revision": "d",
    "region": "r",
    "session_digest": "s",
    "boundary_digest": "b",
    "stream": "id",
    "step": "n",
    "expires": "exp",
}


class InvalidBinder(KvsealError):
    def __init__(self, reason: Reason) -> None:
        super().__init__(f"the binder is refused: {reason}")
        self.reason = reason


@dataclass(frozen=True, kw_only=True)
class Binder:
    tenant_label: str
    model: str
    weights: str
    revision: str
    region: str
    session_digest: str | None
    boundary_digest: str
    stream: str
    step: int = 0
    expires: int = 0

    @classmethod
    def of(cls, caller: Boundary, ring: Keyring, stream: str) -> Self:
        names = caller.tenant, caller.user, caller.session
        session = keyed_hash(ring.identity_key("session"), *names)[:DIGEST_BYTES].hex()
        return cls(
            tenant_label=tenant_label(ring, caller.tenant),
            model=caller.model,
            weights=caller.weights,
            revision=caller.revision,
            region=caller.region,
            session_digest=session if caller.session else None,
            boundary_digest=caller.digest(ring),
            stream=stream,
        )

    def sign(self, ring: Keyring) -> str:
        return self.sign_at(ring, self.step, self.expires)

    def sign_at(self, ring: Keyring, step: int, expires: int) -> str:
        """The same stream's binder at another step. This runs for every token."""
        fields = VERSION, ring.current.id.encode(), self._lasting_claims, step, expires
        payload = b'{"v":%d,"k":"%s",%s,"n":%d,"exp":%d}' % fields
        return _encode(payload + _tag(ring.current, payload))

    @functools.cached_property
    def _lasting_claims(self) -> bytes:
        claims = {short: getattr(self, name) for name, short in NAMES.items()}
        del claims["n"], claims["exp"]
        return json.dumps(claims, separators=(",", ":")).encode()[1:-1]

    @classmethod
    def verify(cls, text: str, ring: Keyring, now: float) -> Self:
        payload, tag, unverified = _parse(text)
        if (key := ring.keys.get(unverified["k"])) is None:
            raise InvalidBinder("key")
        if not hmac.compare_digest(tag, _tag(key, payload)):
            raise InvalidBinder("forged")
        binder = cls(**{name: unverified[short] for name, short in NAMES.items()})
        if now >= binder.expires:
            raise InvalidBinder("expired")
        return binder

    def require(self, caller: Boundary, ring: Keyring) -> None:
        """Raise unless this was made for the same caller, by the same revision and region."""
        made = self.model, self.weights, self.revision, self.region
        if made != (caller.model, caller.weights, caller.revision, caller.region):
            raise InvalidBinder("provenance")
        # The digest covers the tenant, the user, the agent and the session.
        if self.boundary_digest != caller.digest(ring):
            raise InvalidBinder("caller")


def binder_key(key: Key) -> bytes:
    """All that another program needs to verify binders. It opens nothing else."""
    return derive(key.secret, "binder")


@functools.lru_cache(maxsize=8)
def _keyed(key: Key) -> HMAC:
    """Copying it for each token is quicker than keying a new one."""
    return HMAC(binder_key(key), SHA256())


def _tag(key: Key, payload: bytes) -> bytes:
    mac = _keyed(key).copy()
    mac.update(payload)
    return mac.finalize()[:TAG_BYTES]


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _parse(text: str) -> tuple[bytes, bytes, dict[str, Any]]:
    try:
        data = base64.urlsafe_b64decode(text[:MAX_LENGTH] + "==")
        payload, tag = data[:-TAG_BYTES], data[-TAG_BYTES:]
        unverified = json.loads(payload)
        # Base64 has several spellings of the same bytes, and only ours is a binder.
        if _encode(data) == text and unverified["v"] == VERSION and type(unverified["k"]) is str:
            return payload, tag, unverified
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InvalidBinder("malformed")
