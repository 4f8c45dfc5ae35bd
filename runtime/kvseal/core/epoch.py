"""Clock buckets, which roll cached state off even when no operator is running.

This is the library's phase. The gate hashes a conversation's opening into it too, and an engine
takes the bucket from the salt.

    phase  = u64(hash(K("phase"), hex(boundary))[:8]) mod epoch
    bucket = floor((Unix time + phase) / epoch)
"""

from kvseal.core.encoding import Field, keyed_hash
from kvseal.core.keyring import Keyring


def bucket(ring: Keyring, now: float, epoch: int, *phase_of: Field) -> int:
    """The bucket that `now` falls in.

    Each value of `phase_of` turns over at a moment of its own, so that caches do not all go cold
    in the same minute.
    """
    return int((now + phase(ring, epoch, *phase_of)) // epoch)


def phase(ring: Keyring, epoch: int, *phase_of: Field) -> int:
    return int.from_bytes(keyed_hash(ring.identity_key("phase"), *phase_of)[:8]) % epoch
