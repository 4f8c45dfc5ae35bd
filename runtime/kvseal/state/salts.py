"""A scheduler's check of a request's salt, under the present key or one just replaced.

An emergency rotation can fall between a request's admission and its arrival here, too late for the
gate to send it again. It goes on like one that was already running: the ledger knows its key to be
revoked, so it gets no hit and leaves nothing. Admission itself takes only the present key.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvseal.core.boundary import LABEL_BYTES
from kvseal.core.errors import InvalidSalt
from kvseal.core.keyring import Keyring
from kvseal.core.salt import Salt

# Enough to tokenize a request and fetch its media.
GRACE_SECONDS = 60
# The self-test's tenant, which no policy touches. A real label is a keyed hash.
RESERVED_LABEL = "00" * LABEL_BYTES


@dataclass(frozen=True, slots=True)
class Holder:
    """A verified salt, and the identity key that signed it."""

    salt: Salt
    identity: bytes = field(repr=False)

    @property
    def tenant(self) -> str:
        return self.salt.tenant_label


class SaltVerifier:
    def __init__(self, revision: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._revision, self._clock = revision, clock
        self._present: Keyring | None = None
        self._replaced: list[tuple[Keyring, float]] = []

    def follow(self, ring: Keyring | None) -> None:
        if (before := self._present) and not (ring and ring.identity == before.identity):
            self._replaced.append((before, self._clock() + GRACE_SECONDS))
        self._present = ring
        self._forget()

    def verify(self, text: object) -> Holder | None:
        if self._present is None:
            return None
        self._forget()
        for ring in (self._present, *(ring for ring, _ in self._replaced)):
            with contextlib.suppress(InvalidSalt):
                salt = Salt.verify(text, ring, self._revision)
                # The ledger never bars the self-test's tenant, so it has no grace.
                if ring is self._present or salt.tenant_label != RESERVED_LABEL:
                    return Holder(salt, ring.identity)
        return None

    def _forget(self) -> None:
        self._replaced = [(ring, until) for ring, until in self._replaced if self._clock() < until]
