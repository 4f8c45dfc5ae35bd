"""One rank's blocks of one pool in the sealed store. Each copy made on the way is zeroed."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvseal.core.boundary import Provenance
from kvseal.core.encoding import Field, encode
from kvseal.core.pod import Pod
from kvseal.core.salt import Salt
from kvseal.store import metrics
from kvseal.store.entries import Address, Entries

BATCH_BYTES = 32 << 20
Bytes = NDArray[np.uint8]


class BlockFormat(NamedTuple):
    """What a block's bytes mean, beyond the revision. Entries of another format are misses."""

    digest: bytes
    size: int

    @classmethod
    def of(cls, size: int, *description: Field) -> Self:
        return cls(hashlib.sha256(encode(*description)).digest(), size)


class BlockStore:
    """A block is named by its salt, and the fingerprint of the prompt up to its end."""

    def __init__(self, entries: Entries, provenance: Provenance, form: BlockFormat) -> None:
        self.block_bytes = form.size
        self.batch = max(BATCH_BYTES // form.size, 1)
        """How many blocks to move at once."""
        self._entries, self._provenance, self._digest = entries, provenance, form.digest

    def addresses(self, salt: Salt, fingerprints: Sequence[bytes]) -> list[Address]:
        return [Address(salt, self._provenance, one, extra=self._digest) for one in fingerprints]

    def save(self, salt: Salt, fingerprints: Sequence[bytes], rows: Bytes) -> list[bool]:
        """Seal each row, and say whether it was stored. The rows are zero afterwards."""
        try:
            addresses = self.addresses(salt, fingerprints)
            return self._entries.put_many(list(zip(addresses, rows, strict=True)))
        finally:
            rows.fill(0)

    def load(self, salt: Salt, fingerprints: Sequence[bytes], into: Sequence[Bytes]) -> int:
        """Fill the leading targets, up to the first miss. Returns how many."""
        found = self._entries.get_run(self.addresses(salt, fingerprints))
        payloads = [np.frombuffer(one, np.uint8) for one in found]
        try:
            count = [*(len(one) == self.block_bytes for one in payloads), False].index(False)
            for payload, target in zip(payloads[:count], into, strict=False):
                np.copyto(target, payload.reshape(target.shape))
            return count
        finally:
            for payload in payloads:
                payload.fill(0)


def connect(pod: Pod) -> Entries:
    url = pod.store_url or ""
    return Entries.connect(url, ring=pod.ring, policy=pod.policy, prefix=pod.store_prefix)


def count_dropped(salt: Salt, reason: str, blocks: int) -> None:
    for _ in range(blocks):
        metrics.tenant(salt.tenant_label).drop(reason)
