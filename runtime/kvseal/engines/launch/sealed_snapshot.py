"""The keyring, on its way to schedulers in other pods, which must all take it at the same step.

The engine's own messages carry it, and they are not encrypted. So it is sealed, under a key that
only a pod that had the keyring mounted when the engine started can derive.
"""

import base64
from dataclasses import replace
from typing import NamedTuple

from cryptography.fernet import Fernet, InvalidToken

from kvseal.core.errors import KvsealError
from kvseal.core.keyring import Keyring
from kvseal.engines.contract import PolicySnapshot


class SealedSnapshot(NamedTuple):
    without_ring: PolicySnapshot
    ring: bytes | None


class SnapshotSealer:
    def __init__(self, mounted: Keyring) -> None:
        self._fernet = Fernet(base64.urlsafe_b64encode(mounted.identity_key("ranks")))

    def seal(self, snapshot: PolicySnapshot) -> SealedSnapshot:
        ring = self._fernet.encrypt(snapshot.ring.dumps()) if snapshot.ring else None
        return SealedSnapshot(replace(snapshot, ring=None), ring)

    def open(self, sealed: SealedSnapshot) -> PolicySnapshot:
        if sealed.ring is None:
            return sealed.without_ring
        try:
            ring = Keyring.loads(self._fernet.decrypt(sealed.ring))
        except InvalidToken:
            raise KvsealError("the keyring was replaced while the engine was starting") from None
        return replace(sealed.without_ring, ring=ring)
