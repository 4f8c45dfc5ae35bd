"""Reading a request's JSON, strictly.

The engine never gets the client's bytes, only this reading written out again, so the two cannot
disagree about what a body says.
"""

import codecs
import math
from typing import Any

import jiter
import pydantic_core

from kvseal.gate import limits
from kvseal.gate.refusal import Refusal

# How the parser's complaints start, and what they mean. The first goes on to quote the key.
PARSER_ERRORS = {
    "Detected duplicate key": "an object has the same key twice",
    "invalid unicode code point": "it is not UTF-8",
    "number out of range": "a number has too many digits",
    "lone leading surrogate": "a string holds half of a surrogate pair",
    "unexpected end of hex escape": "a string holds half of a surrogate pair",
}

Document = dict[str, Any]


def separators(data: bytes | bytearray) -> int:
    """Count commas and opening brackets, which bound the number of values in a body."""
    return len(data) - len(data.translate(None, b",[{"))


def loads(data: bytes | bytearray) -> Document:
    """Parse a body, or refuse one that is too big or could be read in two ways."""
    if len(data) > limits.BODY_SEPARATORS and separators(data) > limits.BODY_SEPARATORS:
        raise too_large(f"has more than {limits.BODY_SEPARATORS:,} commas and opening brackets")
    text = bytes(data).removeprefix(codecs.BOM_UTF8)  # decoding would copy a large body twice
    try:
        # No cache of strings, which would keep pieces of one tenant's body for the next.
        document = jiter.from_json(text, catch_duplicate_keys=True, cache_mode="none")
    except ValueError as error:
        raise _unreadable(str(error)) from None
    if not isinstance(document, dict):
        raise malformed("it is not an object")
    _require_shallow_and_finite(document)
    return document


def dumps(value: object) -> bytes:
    return pydantic_core.to_json(value)  # twice as fast as json on a long prompt


def _unreadable(complaint: str) -> Refusal:
    if complaint.startswith("recursion limit"):
        return _too_deep()
    problem, _, place = complaint.rpartition(" at ")
    reworded = (ours for theirs, ours in PARSER_ERRORS.items() if problem.startswith(theirs))
    return malformed(f"{next(reworded, problem)} ({place})")


def _require_shallow_and_finite(document: Document) -> None:
    level: list[Any] = [document]
    for _ in range(limits.BODY_DEPTH):
        parents, level = level, []
        for parent in parents:
            for child in parent.values() if type(parent) is dict else parent:
                if type(child) in (dict, list):
                    level.append(child)
                elif type(child) is float and not math.isfinite(child):
                    raise malformed("a number is NaN or infinite")
        if not level:
            return
    raise _too_deep()


def malformed(problem: str) -> Refusal:
    return Refusal(400, "invalid_json", f"the body is not valid JSON for this API: {problem}")


def too_large(problem: str) -> Refusal:
    return Refusal(413, "body_too_large", f"the body {problem}")


def _too_deep() -> Refusal:
    message = f"the body is nested more than {limits.BODY_DEPTH} levels deep"
    return Refusal(400, "body_too_deep", message)
