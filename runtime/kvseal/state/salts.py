"""The keys under which a scheduler takes a salt.

An emergency rotation can fall between a request's admission and its arrival here, too late for the
gate to send it again. It goes on like one that was already running: the ledger knows its key to be
revoked, so it gets no hit and leaves nothing. Admission itself takes only the present key.
"""

import contextlib
import time
from collections.abc import Callable

from kvseal.core.errors import InvalidSalt
from kvseal.core.keyring import Keyring
from kvseal.core.salt import Salt
from kvseal.state.snapshot import RESERVED_LABEL

# Enough to tokenize a request and fetch its media.
GRACE_SECONDS = 60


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

    def verify(self, text: object) -> tuple[Salt, bytes] | None:
        """The salt, and the identity key that signed it. None if it is refused."""
        if self._present is None:
            return None
        self._forget()
        for ring in (self._present, *(ring for ring, _ in self._replaced)):
            with contextlib.suppress(InvalidSalt):
                salt = Salt.verify(text, ring, self._revision)
                # The ledger never bars the self-test's tenant, so it has no grace.
                if ring is self._present or salt.tenant_label != RESERVED_LABEL:
                    return salt, ring.identity
        return None

    def _forget(self) -> None:
        self._replaced = [(ring, until) for ring, until in self._replaced if self._clock() < until]
