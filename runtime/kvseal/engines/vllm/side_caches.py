"""The caches in vLLM's core that the salt does not cover. Each would be a timing channel.

The launcher turns off the media processor's cache, which is in the API process. `grammars` has
the rest.
"""

import hashlib
import importlib.util
from typing import Any

import vllm

from kvseal.core.encoding import encode
from kvseal.engines.vllm.patches import TOOL_PARSERS


def forget_tools() -> None:
    """Take the tool parsers' caches off, in the API process."""
    if vllm.__version_tuple__ >= (0, 35) or importlib.util.find_spec(TOOL_PARSERS.rows[0].owner):
        TOOL_PARSERS.uncache()


def scope_media(request: Any) -> None:
    """Key the encoder's cache by boundary too, and not by content or a client's name alone."""
    for feature in request.mm_features or ():
        scoped = encode(request.cache_salt, feature.identifier)
        feature.identifier = hashlib.sha256(scoped).hexdigest()


def drop_unused_media(cache: Any) -> None:
    """Drop encoders' outputs that no request needs. No purge would reach them."""
    while cache.freeable:
        identifier, size = cache.freeable.popitem()
        del cache.cached[identifier], cache.num_embeds_by_hash[identifier]
        cache.freed.append(identifier)
        cache.num_free_slots += size
