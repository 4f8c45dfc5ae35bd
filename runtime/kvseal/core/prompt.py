"""Prompt fingerprints: keyed, so that nobody without the keyring can test a guess at a prompt.

A block's fingerprint covers every token from the prompt's first to the block's last.

    prompt = HMAC(K("prompt"), each token id as 8 signed little-endian bytes)
"""

import struct
from collections.abc import Iterable

from kvseal.core.encoding import begun_hash
from kvseal.core.errors import ConfigError
from kvseal.core.keyring import Keyring

TOKEN_BYTES = 8


def fingerprint(ring: Keyring, token_ids: Iterable[int]) -> bytes:
    mac = begun_hash(ring.identity_key("prompt")).copy()
    mac.update(_pack(token_ids))
    return mac.finalize()


def chain(ring: Keyring, token_ids: Iterable[int], block_size: int) -> list[bytes]:
    """The fingerprint of the whole prompt so far, at the end of each whole block."""
    if type(block_size) is not int or block_size < 1:
        raise ConfigError("block_size must be a whole number, 1 or more")
    packed = _pack(token_ids)
    stride = block_size * TOKEN_BYTES
    running = begun_hash(ring.identity_key("prompt")).copy()
    fingerprints = []
    for end in range(stride, len(packed) + 1, stride):
        running.update(packed[end - stride : end])
        fingerprints.append(running.copy().finalize())
    return fingerprints


def _pack(token_ids: Iterable[int]) -> bytes:
    try:
        # Arrays and tensors are slow to iterate, and a tensor may be on another device.
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        # A set or a mapping has no order that would identify a prompt.
        if not isinstance(ids, (str, set, frozenset, dict)):
            ids = tuple(ids)
            return struct.Struct(f"<{len(ids)}q").pack(*ids)
    except (struct.error, TypeError):
        pass
    raise ConfigError("token_ids must be one flat sequence of 64-bit integers")
