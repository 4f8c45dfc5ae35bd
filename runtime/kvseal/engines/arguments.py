"""An engine's command line, read as its parser would read it, where the engine is not installed."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

_FLAG = re.compile(r"--?[A-Za-z_]")


@dataclass(frozen=True)
class Option:
    """A flag, and the words that follow it."""

    flag: str
    """Its full name if that is known, and otherwise as it was typed."""
    key: str
    """What follows a dot, as in vLLM's `--speculative-config.method`."""
    values: tuple[str, ...]
    words: tuple[str, ...]
    """All of it, as it was typed."""

    @property
    def value(self) -> str:
        return self.values[0] if self.values else ""


def is_flag(word: str) -> bool:
    return bool(_FLAG.match(word))


def parse(args: Iterable[str], spellings: Mapping[str, str]) -> list[Option]:
    """Group words by flag. `spellings` gives the full name for each name that is known."""
    options: list[Option] = []
    for word in args:
        if is_flag(word):
            typed, equals, value = word.partition("=")
            name, _, key = typed.partition(".")
            flag = _full_name(name.replace("_", "-"), spellings)
            options.append(Option(flag, key, (value,) if equals else (), (word,)))
        elif options:
            last = options.pop()
            options.append(replace(last, values=(*last.values, word), words=(*last.words, word)))
    return options


def value_of(options: Sequence[Option], setting: str) -> str | None:
    """What a flag, or FLAG.KEY in a flag's JSON, is last set to. A switch that is on gives ''."""
    flag, _, key = setting.partition(".")
    opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
    found = None
    for option in options:
        if option.flag == opposite:
            found = None
        elif option.flag == flag and key in ("", option.key):
            found = option.value
        elif option.flag == flag and not option.key:
            found = _in_json(option.value, key)
    return found


def _full_name(name: str, spellings: Mapping[str, str]) -> str:
    """A parser completes a name that is cut short, and takes -n2 for -n 2."""
    for known in (name, name[:2]):
        if known in spellings:
            return spellings[known]
    return next((flag for known, flag in spellings.items() if known.startswith(name)), name)


def _in_json(text: str, key: str) -> str | None:
    try:
        value = json.loads(text).get(key)
    except (ValueError, AttributeError, RecursionError):
        return None
    return None if value is None else str(value)
