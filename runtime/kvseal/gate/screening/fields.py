"""Which fields the running engine knows, from the OpenAPI schema that it serves.

The schema only decides whether a field with no rule is refused or left out. It never lets one in.
A field's name is its path with no list indexes, such as `messages.content.text`.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

NAME = r"[A-Za-z_][A-Za-z0-9_-]*(\.[A-Za-z_][A-Za-z0-9_-]*)*"
# Schemas are recursive. No rule looks deeper than `messages.content.content.content.source.url`.
DEPTH = 6

Schema = dict[str, Any]


def known_fields(openapi: bytes, paths: Iterable[str]) -> dict[str, frozenset[str]] | None:
    """The fields of each path's request, or None if this is not an OpenAPI document."""
    try:
        document = json.loads(openapi)
        named = document["components"]["schemas"]
        bodies = {path: _bodies(document["paths"].get(path, {})) for path in paths}
        return {path: frozenset(_names(bodies[path], named, DEPTH)) for path in bodies}
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _bodies(operations: Schema) -> list[Schema]:
    content = operations.get("post", {}).get("requestBody", {}).get("content", {})
    return [media["schema"] for media in content.values()]


def _names(schemas: list[Schema], named: dict[str, Schema], depth: int) -> Iterator[str]:
    for name, members in _properties(schemas, named).items():
        yield name
        if depth > 1:
            yield from (f"{name}.{inner}" for inner in _names(members, named, depth - 1))


def _properties(schemas: list[Schema], named: dict[str, Schema]) -> dict[str, list[Schema]]:
    """The properties of every object that these schemas allow, alone or in a list."""
    properties = defaultdict(list)
    pending, followed = list(schemas), set()
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            continue
        if (reference := schema.get("$ref")) and reference not in followed:
            followed.add(reference)
            pending.append(named[reference.rpartition("/")[2]])
        if "items" in schema:
            pending.append(schema["items"])
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += schema.get(keyword, [])
        for name, member in schema.get("properties", {}).items():
            properties[name].append(member)
    return properties
