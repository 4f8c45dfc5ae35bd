"""The caches in vLLM's core that the salt does not cover. Each would be a timing channel.

The launcher turns off the media processor's cache, which is in the API process. `grammars` has
the rest.
"""

import hashlib
from typing import Any

from vllm.multimodal.inputs import MultiModalFeatureSpec

from kvseal.core.encoding import encode
from kvseal.engines.kind import require


def check_hooks(cache: Any) -> None:
    """At the start, since these are first needed for a request with media."""
    require(MultiModalFeatureSpec, "identifier")
    require(cache, "freeable", "cached", "num_embeds_by_hash", "freed", "num_free_slots")


def scope_media(request: Any) -> None:
    """The encoder's cache is keyed on an item's content, or on a name that the client chose."""
    for feature in request.mm_features or ():
        scoped = encode(request.cache_salt, feature.identifier)
        feature.identifier = hashlib.sha256(scoped).hexdigest()


def drop_unused_media(cache: Any) -> None:
    """vLLM keeps an encoder's output until it needs the room, which no purge would reach."""
    while cache.freeable:
        identifier, size = cache.freeable.popitem()
        del cache.cached[identifier], cache.num_embeds_by_hash[identifier]
        cache.freed.append(identifier)
        cache.num_free_slots += size
