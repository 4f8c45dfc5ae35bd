"""The signed salt: how the gate tells the engine whose request this is, without a name.

It is sent as `cache_salt`, in 114 hex digits:

    body = u8(1) ‖ label ‖ u64(generation) ‖ u64(bucket) ‖ boundary
    salt = hex(body ‖ hash(K("salt"), revision, body)[:16])

A reader checks the length, the case, the tag for its own revision, and the version. It gives one
error for all four.
"""

import hmac
import re
import struct
from dataclasses import dataclass
from typing import Self

from kvseal.core.boundary import DIGEST_BYTES, LABEL_BYTES, Boundary, tenant_label
from kvseal.core.encoding import keyed_hash
from kvseal.core.errors import InvalidSalt
from kvseal.core.keyring import Keyring

VERSION = 1
TAG_BYTES = 16
BODY = struct.Struct(f">B{LABEL_BYTES}sQQ{DIGEST_BYTES}s")
SHAPE = re.compile(f"[0-9a-f]{{{2 * (BODY.size + TAG_BYTES)}}}")


@dataclass(frozen=True)
class Salt:
    """A boundary during one epoch."""

    tenant_label: str
    generation: int
    bucket: int
    boundary_digest: str

    @classmethod
    def of(cls, boundary: Boundary, ring: Keyring, *, generation: int, bucket: int) -> Self:
        return cls(tenant_label(ring, boundary.tenant), generation, bucket, boundary.digest(ring))

    def sign(self, ring: Keyring, revision: str) -> str:
        body = BODY.pack(
            VERSION,
            bytes.fromhex(self.tenant_label),
            self.generation,
            self.bucket,
            bytes.fromhex(self.boundary_digest),
        )
        return (body + _tag(ring, revision, body)).hex()

    @classmethod
    def verify(cls, text: object, ring: Keyring, revision: str) -> Self:
        if not isinstance(text, str) or not SHAPE.fullmatch(text):
            raise InvalidSalt
        unverified = bytes.fromhex(text)
        body, tag = unverified[:-TAG_BYTES], unverified[-TAG_BYTES:]
        if not hmac.compare_digest(tag, _tag(ring, revision, body)) or body[0] != VERSION:
            raise InvalidSalt
        _, label, generation, bucket, digest = BODY.unpack(body)
        return cls(label.hex(), generation, bucket, digest.hex())


def _tag(ring: Keyring, revision: str, body: bytes) -> bytes:
    # Under the identity key: a salt that changed with each rotation would empty the engine's cache.
    return keyed_hash(ring.identity_key("salt"), revision, body)[:TAG_BYTES]
