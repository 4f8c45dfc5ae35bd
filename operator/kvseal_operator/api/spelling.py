"""Suggesting the name that somebody meant."""

import difflib
from collections.abc import Iterable


def suggestion(word: str, known: Iterable[str]) -> str:
    """A question to end a message with, or nothing if no known name is near."""
    by_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_case, 1)
    return f"; did you mean {by_case[close[0]]}?" if close else ""
