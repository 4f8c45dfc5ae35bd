"""Encodings that can be read in one way only, and the keyed hash under every digest.

`encode` writes each field as a type byte, its length as four big-endian bytes, and its data:

    s  a string    UTF-8, not normalised; a lone surrogate takes its three-byte form
    b  bytes       as they are
    i  an integer  decimal ASCII with no leading zeros, and "-" if it is negative
    n  absent      no data

    encode("é", 12, absent) = 7300000002c3a9 69000000023132 6e00000000
    hash(key, fields...)    = HMAC(key, encode(fields...))

In every format, `‖` joins bytes, `x[:n]` is the first n bytes, hex is lower-case, `u8` and `u64`
are unsigned and big-endian, and HMAC is HMAC-SHA256. Compare every MAC in constant time.
"""

import functools
import operator
from typing import Any

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from kvseal.core.errors import ConfigError

Field = str | bytes | int | None


def encode(*fields: Field) -> bytes:
    """Each field as a type byte, a length and its bytes, so no two lists share an encoding."""
    parts = []
    for field in fields:
        if isinstance(field, str):
            kind, data = b"s", field.encode("utf-8", "surrogatepass")
        elif field is None:
            kind, data = b"n", b""
        elif isinstance(field, bytes):
            kind, data = b"b", field
        else:
            kind, data = b"i", b"%d" % operator.index(field)
        parts.append(kind + len(data).to_bytes(4) + data)
    return b"".join(parts)


def keyed_hash(key: bytes, *fields: Field) -> bytes:
    # Not hmac.digest, which gives up the GIL and then waits far longer for it than the hash took.
    mac = begun_hash(key).copy()
    mac.update(encode(*fields))
    return mac.finalize()


@functools.lru_cache(maxsize=1024, typed=True)
def begun_hash(key: bytes, *fields: Field) -> HMAC:
    """A keyed hash that has taken in its first fields. It is shared, so go on with a copy."""
    mac = HMAC(key, SHA256())
    mac.update(encode(*fields))
    return mac


def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json.loads`, which would let the second of two fields undo the first."""
    if len(fields := dict(pairs)) != len(pairs):
        raise ConfigError("a field appears twice in one JSON object; keep one")
    return fields
