"""Waiting for a primary's replicas to catch up with it."""

import time
from collections.abc import Callable

from kvseal.core.errors import StoreError
from kvseal.store.redis.replies import ProtocolError, Reply, ServerError, as_int, as_list, as_text
from kvseal.store.redis.url import Endpoint
from kvseal.store.redis.wire import Deadline

POLL_SECONDS = 0.1


def wait(primary: Endpoint, role: Callable[[], Reply], deadline: Deadline) -> None:
    """Return once each connected replica has all that the primary has now. `role` sends ROLE.

    WAIT would not do: it covers one connection's writes, and must be told how many replicas exist.
    """
    reply = role()
    if isinstance(reply, ServerError) and reply.code in ("NOPERM", "ERR"):
        return
    goal, replicas = _offsets(primary, reply)
    while behind := sum(offset < goal for offset in replicas):
        try:
            time.sleep(min(POLL_SECONDS, deadline.left()))
        except TimeoutError:
            raise StoreError(
                f"{behind} of the replicas of {primary} may still hold what was deleted; try again "
                "when they have caught up"
            ) from None
        _, replicas = _offsets(primary, role())


def _offsets(primary: Endpoint, reply: Reply) -> tuple[int, list[int]]:
    """How far the primary has got, and how far each of its replicas says that it has."""
    kind, own, replicas, *_ = as_list(reply, 3)
    if kind != b"master":
        raise StoreError(f"{primary} is a replica, not the primary")
    offsets = [as_text(as_list(replica, 3)[2]) for replica in as_list(replicas)]
    if not all(offset.isdecimal() and len(offset) < 20 for offset in offsets):
        raise ProtocolError
    return as_int(own), list(map(int, offsets))
