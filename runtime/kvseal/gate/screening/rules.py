"""The words in which each API's fields are described.

A field with no rule passes if the owner lists it. If not, it is left out where the engine would
ignore it, and refused where the engine may act on it.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, core_schema

from kvseal.gate.refusal import Refusal
from kvseal.gate.screening.document import Document

# No user, no backslash and no space, on which URL parsers differ about the host.
REMOTE_URL = re.compile(r"https://([A-Za-z0-9.:-]+)/[!-\[\]-~]*")
QUOTED_CHARACTERS = 64

_INTEGER = SchemaValidator(core_schema.int_schema())


@dataclass(frozen=True)
class Options:
    """What screening goes by beside the rules: the owner's settings, and the engine's schema."""

    media_hosts: Collection[str] = ()
    pass_fields: Collection[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    """More names for a model, each with the name that the engine serves it under."""
    engine_fields: Collection[str] | None = None
    """The fields that the engine knows on this route. None if it has not said."""


@dataclass
class Walk:
    """One pass over a body: where it has got to, and what it has counted."""

    options: Options
    body: Document = field(repr=False)
    size: int
    path: list[str | int] = field(default_factory=list)
    dropped: int = 0
    variable_bytes: int = 0

    def names(self) -> list[str]:
        return [step for step in self.path if isinstance(step, str)]

    def place(self) -> str:
        """The path as a client would write it, such as `messages[1].content`."""
        steps = (
            f".{step[:QUOTED_CHARACTERS]}" if isinstance(step, str) else f"[{step}]"
            for step in self.path
        )
        return "".join(steps).removeprefix(".")

    def invalid(self, problem: str) -> Refusal:
        return self._refusal("invalid_value", problem, self.names())

    def refused(self, reason: str, *, clients_name: bool = False) -> Refusal:
        """`clients_name` says that the client made up the last name, which keeps it out of logs."""
        names = self.names()[:-1] if clients_name else self.names()
        return self._refusal("unsupported_parameter", f"is refused: {reason}", names)

    def _refusal(self, code: str, problem: str, names: list[str]) -> Refusal:
        place = self.place()
        return Refusal(400, code, f"{place} {problem}", param=place, field=".".join(names) or None)


class Fate(Enum):
    KEEP = auto()
    DROP = auto()
    UNKNOWN = auto()
    """For a field with no rule, in an object whose fields the engine's schema lists."""
    UNJUDGED = auto()
    """For a field with no rule, in an object of which the engine reads every field."""


# Given a value, a check returns what the engine gets, or raises a Refusal.
Check = Callable[[Any, Walk], Any]
Rules = Mapping[str, Fate | Check]


def each(rule: Fate | Check, names: str) -> Rules:
    return dict.fromkeys(names.split(), rule)


def keep(names: str) -> Rules:
    return each(Fate.KEEP, names)


def drop(names: str) -> Rules:
    return each(Fate.DROP, names)


@dataclass(frozen=True)
class _Refuse:
    reason: str
    unless: tuple[Any, ...]

    def __call__(self, value: Any, walk: Walk) -> Any:
        if value not in self.unless:
            raise walk.refused(self.reason)
        return value


def refuse(reason: str, *, unless: tuple[Any, ...] = ()) -> Check:
    return _Refuse(reason, unless)


def refused_by(rules: Rules) -> set[str]:
    return {name for name, rule in rules.items() if isinstance(rule, _Refuse)}


def object_of(rules: Rules, *, others: Fate = Fate.UNKNOWN) -> Check:
    kept_as_is, left_out = Fate.KEEP, Fate.DROP  # an enum's member is slow to look up

    def check(value: Any, walk: Walk) -> Document:
        if not isinstance(value, dict):
            raise walk.invalid("must be an object")
        kept, path = {}, walk.path
        path.append("")
        for name, member in value.items():
            rule = rules.get(name, others)
            if rule is kept_as_is:
                kept[name] = member
            # Clients write null for a field that they do not use.
            elif rule is not left_out and member is not None:
                path[-1] = name
                if callable(rule):
                    kept[name] = rule(member, walk)
                elif _passes_without_rule(rule, walk):
                    kept[name] = member
        path.pop()
        return kept

    return check


def _passes_without_rule(fate: Fate, walk: Walk) -> bool:
    """Whether the field that the walk is at passes. If not, it is counted or refused."""
    name, known = ".".join(walk.names()), walk.options.engine_fields
    if name in walk.options.pass_fields:
        return True
    if known is not None and name not in known and fate is Fate.UNKNOWN:
        walk.dropped += 1
        return False
    reason = (
        "the gate does not know it, and the engine may act on it; "
        "leave it out, or ask the service's owner to list it in gate.passFields"
    )
    raise walk.refused(reason, clients_name=name not in (known or ()))


def list_of(check_item: Check, *, without: Callable[[Any], bool] | None = None) -> Check:
    """A list of checked items. Those for which `without` is true are left out, and counted."""

    def check(value: Any, walk: Walk) -> list[Any]:
        if not isinstance(value, list):
            raise walk.invalid("must be a list")
        kept, path = [], walk.path
        path.append(0)
        for index, item in enumerate(value):
            path[-1] = index
            if without and without(item):
                walk.dropped += 1
            else:
                kept.append(check_item(item, walk))
        path.pop()
        return kept

    return check


def string(value: Any, walk: Walk) -> str:
    if not isinstance(value, str):
        raise walk.invalid("must be a string")
    return value


def at_most(most: int, reason: str) -> Check:
    def check(value: Any, walk: Walk) -> int:
        try:  # as the engines do, which take "2" or 2.0 for 2
            number: int = _INTEGER.validate_python(value)
        except ValidationError:
            raise walk.invalid("must be an integer") from None
        if number > most:
            raise walk.refused(f"{reason}; ask for {most} at most")
        return number

    return check


def one_or_list(check: Check) -> Check:
    several = list_of(check)
    return lambda value, walk: (several if isinstance(value, list) else check)(value, walk)


def string_or(check: Check, as_string: Check = string) -> Check:
    return lambda value, walk: (as_string if isinstance(value, str) else check)(value, walk)


def media_url(value: Any, walk: Walk) -> str:
    """An inline or allowed URL. The engine would fetch any from inside the cluster, or open it."""
    url = string(value, walk)
    if url.startswith("data:"):
        return url
    if (remote := REMOTE_URL.fullmatch(url)) and remote[1].lower() in walk.options.media_hosts:
        return url
    raise walk.refused(
        "send media inline as a data: URL, or from an allowed host by a plain https:// URL"
    )
