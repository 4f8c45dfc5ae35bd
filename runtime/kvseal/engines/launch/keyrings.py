"""One keyring for schedulers in several pods, with no key on the wire between them.

All must take a new identity key at the same step, and their kubelets deliver it at different times.
So each rank reads its own pod's mount, and says which keyrings it has seen. The leader only names
the one to take, once every rank has it. Until then they follow none, and nothing is cached.
"""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from kvseal.core.encoding import keyed_hash
from kvseal.core.errors import ConfigError
from kvseal.core.keyring import Keyring
from kvseal.core.pod import Pod
from kvseal.core.salt import BODY, SHAPE, Salt
from kvseal.engines.contract import RESERVED_LABEL, Holder, PolicySnapshot
from kvseal.engines.launch.nodes import Nodes
from kvseal.state.tcp_acks import connect

RANKS = "keyrings"


class NamedSnapshot(NamedTuple):
    without_ring: PolicySnapshot
    ring: str | None
    awaited: bool = False
    """The leader has a keyring that some rank has not seen yet."""


def name_of(ring: Keyring) -> str:
    """Of its identity key, which is all that a scheduler uses. A rotation keeps it."""
    return keyed_hash(ring.identity_key("replica-check"), b"").hex()


class LeaderKeyrings:
    """The API process's end. Make it after every rank has made its own."""

    def __init__(self, several: Nodes) -> None:
        self._store = connect(several.store)

    def name(self, snapshot: PolicySnapshot) -> NamedSnapshot:
        bare = replace(snapshot, ring=None)
        name = name_of(snapshot.ring) if snapshot.ring else None
        if name and self._store.add(f"{RANKS}/{name}", 0) < self._store.add(RANKS, 0):
            return NamedSnapshot(bare, None, awaited=True)
        return NamedSnapshot(bare, name)


class RankKeyrings:
    """A scheduler's end."""

    def __init__(self, several: Nodes, pod: Pod) -> None:
        self._store, self._pod = connect(several.store), pod
        # None is forgotten: the leader may name one after this pod's mount has moved on.
        self._seen: dict[str, Keyring] = {}
        self._awaited = False
        self._store.add(RANKS, 1)
        self.look()

    def look(self) -> None:
        """Read the mount. Call it often."""
        with contextlib.suppress(ConfigError):
            ring = self._pod.ring()
            if (name := name_of(ring)) not in self._seen:
                self._store.add(f"{RANKS}/{name}", 1)
            self._seen[name] = ring

    def take(self, named: NamedSnapshot) -> PolicySnapshot:
        self.look()
        self._awaited = named.awaited
        return replace(named.without_ring, ring=self._seen[named.ring] if named.ring else None)

    def while_awaited(self, unverified: object) -> Holder | None:
        """A holder for a salt that only the leader's admission can verify yet.

        It is under no key, so its request runs as one under a revoked key does: it gets no hit,
        and leaves nothing. The ledger never bars the self-test's tenant, so that is refused.
        """
        if not (self._awaited and isinstance(unverified, str) and SHAPE.fullmatch(unverified)):
            return None
        _, label, generation, bucket, digest = BODY.unpack_from(bytes.fromhex(unverified))
        salt = Salt(label.hex(), generation, bucket, digest.hex())
        return None if salt.tenant_label == RESERVED_LABEL else Holder(salt, identity=b"")
