"""Whether a store answers."""

from kvseal.core.address import Keyspace
from kvseal.core.errors import StoreError
from kvseal.store.backend import Backend

# Enough to reach every shard of a small Cluster.
KEYS = 32


def fault(backend: Backend, prefix: str) -> str | None:
    """Why the store cannot be read under the prefix, or None. It blocks for the URL's timeout.

    It reads keys that never exist, so it needs the login and the ACL that a lookup does, writes
    nothing, and takes one round trip to each server. The text holds no credential.
    """
    start = Keyspace(prefix).entries()
    try:
        answers = backend.get([(f"{start}health:{n}", lambda *_: None) for n in range(KEYS)])
    except StoreError as error:
        return str(error)
    return next((str(answer) for answer in answers if isinstance(answer, StoreError)), None)
