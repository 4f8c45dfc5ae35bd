"""From a store's URL to its back end."""

from kvseal.core.errors import ConfigError
from kvseal.store.backend import Backend
from kvseal.store.memory import MemoryBackend
from kvseal.store.redis.backend import RedisBackend
from kvseal.store.redis.url import RedisUrl


def connect(url: str) -> Backend:
    """A URL that is not valid raises ConfigError. A store that is down does not."""
    if not isinstance(url, str):
        raise ConfigError("the store URL must be a string")
    # A URL that was put in a Secret with `echo` ends in a newline.
    url = url.strip()
    if url.startswith("memory:"):
        return MemoryBackend.from_url(url)
    return RedisBackend(RedisUrl.parse(url))
