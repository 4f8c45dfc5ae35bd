"""The caches in vLLM's core that the salt does not cover. Each would be a timing channel.

The launcher turns off the media processor's cache, which is in the API process. `grammars` has
the rest.
"""

import hashlib
import importlib.util
import inspect
from typing import Any

import vllm
from vllm.multimodal.inputs import MultiModalFeatureSpec

from kvseal.core.encoding import encode
from kvseal.engines.patches import replace, require

_TOOL_GRAMMARS = "vllm.parser.response_template_grammar"


def check_hooks(cache: Any) -> None:
    """At the start, since these are first needed for a request with media."""
    require(MultiModalFeatureSpec, "identifier")
    require(cache, "freeable", "cached", "num_embeds_by_hash", "freed", "num_free_slots")


def forget_tools() -> None:
    """In the API process. From 0.35 on, a tool parser remembers what it made of tools' schemas."""
    if vllm.__version_tuple__ < (0, 35) and not importlib.util.find_spec(_TOOL_GRAMMARS):
        return
    module = importlib.import_module(_TOOL_GRAMMARS)
    for name in ("_regex_compiles", "_json_compiles", "_endings", "_spells_closer"):
        replace(module, name, inspect.unwrap(getattr(module, name)))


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
