"""Which replica serves a request: rendezvous hashing with bounded load.

Every gate ranks the replicas alike for one conversation, with no shared index. The ranking comes
from a keyed hash of the boundary, so it tells one boundary nothing of another's prompts.

    key   = hash(K("placement"), hex(boundary), opening)
    score = BLAKE2b("https://ADDRESS:PORT", keyed with key, 8 bytes); the lowest is the home
"""

import hashlib
from collections.abc import Container, Iterable, Mapping

from kvseal.core.encoding import keyed_hash
from kvseal.core.keyring import Keyring

# A replica has room while its requests in flight are under a factor of the fleet's mean, plus some
# slack. A conversation's home has more room for it than for others, unless it is already running
# there. So a hot conversation spills over before it drives any other from its cache.
FACTOR, SLACK = 1.25, 2
HOME_FACTOR, HOME_SLACK = 1.5, 4


def conversation_key(ring: Keyring, boundary_digest: str, opening: str) -> bytes:
    """What places a conversation. It outlasts epochs and purges, so that neither moves any."""
    return keyed_hash(ring.identity_key("placement"), boundary_digest, opening)


def ranking(key: bytes, replicas: Iterable[str]) -> list[str]:
    """The replicas, from the conversation's home to its last resort."""
    keyed = hashlib.blake2b(key=key, digest_size=8)

    def score(replica: str) -> bytes:
        hashed = keyed.copy()
        hashed.update(replica.encode())
        return hashed.digest()

    return sorted(replicas, key=score)


def has_room(load: int, mean: float, *, home: bool = False, running: bool = False) -> bool:
    if home and not running:
        return load < HOME_FACTOR * mean + HOME_SLACK
    return load < FACTOR * mean + SLACK


def choose(key: bytes, loads: Mapping[str, int], running: Container[str] = ()) -> str:
    """Where gates that knew every load would serve a request.

    `running` are the replicas on which a request with the same key is in flight.
    """
    mean = sum(loads.values()) / len(loads)
    return next(
        one
        for rank, one in enumerate(ranking(key, loads))
        if has_room(loads[one], mean, home=not rank, running=one in running)
    )
