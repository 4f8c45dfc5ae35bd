"""From a store's URL to its back end."""

from pathlib import Path

from kvseal.core.errors import ConfigError
from kvseal.store.backend import Backend
from kvseal.store.memory import MemoryBackend
from kvseal.store.redis.backend import RedisBackend
from kvseal.store.redis.url import RedisUrl


def connect(url: str) -> Backend:
    """The back end for a URL. One that is not valid raises ConfigError; an outage does not."""
    if not isinstance(url, str):
        raise ConfigError("the store URL must be a string")
    # A URL that was put in a Secret with `echo` ends in a newline.
    url = url.strip()
    if url.startswith("memory:"):
        return MemoryBackend.from_url(url)
    return RedisBackend(RedisUrl.parse(url))


def named_files(url: str) -> list[Path]:
    """The files that `connect(url)` would read: none, if that is not a valid Redis URL."""
    try:
        return RedisUrl.parse(url.strip()).files
    except ConfigError:
        return []
