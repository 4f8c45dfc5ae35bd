"""The names with which a client narrows its boundary."""

import json

from kvseal.gate import limits
from kvseal.gate.refusal import invalid


def narrowing_name(value: object, param: str) -> str | None:
    # Ignoring an empty name would give a client a wider boundary than it meant to ask for.
    if value is None or (isinstance(value, str) and 0 < len(value) <= limits.NAME_CHARACTERS):
        return value
    form = f"a string of 1 to {limits.NAME_CHARACTERS} characters"
    raise invalid(param, f"must be {form}, or be left out")


def joined(*names: str | None) -> str | None:
    """Several optional names as one, such that no two lists give the same."""
    return json.dumps(names) if any(names) else None
