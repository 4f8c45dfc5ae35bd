"""The one way in which kvseal changes an engine: by a table that is verified before it is used.

A table has a row for each name that kvseal replaces, overrides, sets, or first reads long after the
start. If a release had moved one of those, our code would silently not run. A row is one of:

    "free(self, blocks)"   a function with just these parameters
    "free(self, order?)"   one that some tested releases lack
    "free(self, ...)"      any more, which kvseal passes on unread
    "from_*(...)"          all the functions whose names match
    "cache_salt"           a field or a constant
    "+kvseal_plan"         a name that kvseal adds
"""

import dis
import fnmatch
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from kvseal.core.errors import ConfigError

# Reasons that both engines have.
FAIR = "shares a busy engine between tenants by it"
METERED = "counts each request's tokens by it: an aborted request's reply has no usage"
UNCACHED = "takes its cache off, which would show one tenant another's tools"
_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


@dataclass(frozen=True)
class Patch:
    owner: str
    """A module, or `module:Class`."""
    target: str
    reason: str

    @property
    def name(self) -> str:
        return self.target.partition("(")[0].removeprefix("+")

    @property
    def parameters(self) -> list[str] | None:
        """None for what is not a function."""
        _, is_function, listed = self.target.removesuffix(")").partition("(")
        return listed.replace(",", " ").split() if is_function else None

    def covers(self, target: object) -> bool:
        """Whether a module, a class or an object is this row's owner, or of its class."""
        if target is (owner := self._resolved()):
            return True
        kind = target if isinstance(target, type) else type(target)
        return isinstance(owner, type) and issubclass(kind, owner)

    def fault(self) -> str | None:
        """How the engine differs from this row, if it does."""
        try:
            owner = self._resolved()
        except (ImportError, AttributeError) as error:
            return f"is missing ({error})"
        return self.fault_in(owner)

    def fault_in(self, owner: object) -> str | None:
        if self.target[0] == "+":
            return None
        if not _has(owner, self.name):
            return "is missing"
        if (wanted := self.parameters) is None or wanted == ["..."]:
            return None
        if not callable(function := getattr(owner, self.name, None)):
            return "is no longer a function"
        given = inspect.signature(function).parameters.values()
        names = [_STARS.get(one.kind, "") + one.name for one in given]  # type: ignore[call-overload]
        wanted = [one.rstrip("?") for one in wanted if one[-1] != "?" or one[:-1] in names]
        if wanted[-1:] == ["..."]:
            wanted[-1:] = names[len(wanted) - 1 :]
        return None if names == wanted else f"now takes ({', '.join(names)})"

    def _resolved(self) -> object:
        return pkgutil.resolve_name(self.owner if ":" in self.owner else f"{self.owner}:")


class PatchTable:
    """The rows that one of an engine's processes needs, by owner, each with its reason."""

    def __init__(self, product: str, rows: Mapping[str, Mapping[str, str]]) -> None:
        self.rows = [Patch(owner, *row) for owner, its in rows.items() for row in its.items()]
        self._product = product
        self._verified = False

    def verify(self) -> None:
        """Raise ConfigError, by name, for a target that is missing or has another signature."""
        # Only once, for after that some of the targets are ours.
        for row in () if self._verified else self.rows:
            if fault := row.fault():
                target = f"{row.owner.replace(':', '.')}.{row.target}"
                raise ConfigError(
                    f"this {self._product} lacks a hook that kvseal needs: {target} {fault}. "
                    f"kvseal {row.reason}; use a release that it is tested with"
                )
        self._verified = True

    def replace(self, owner: object, name: str, ours: object) -> None:
        """Set a name of a module, a class or an object."""
        self._require_row(owner, name)
        setattr(owner, name, ours)

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> Any:
        """Have `around` called in a function's place, with that function first. Returns it too."""
        self._require_row(owner, name)
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        # A partial is quicker, and only a class needs a function, to be given its object.
        is_class = isinstance(owner, type)
        self.replace(owner, name, method if is_class else functools.partial(around, original))
        return original

    def uncache(self) -> None:
        """Put each function whose row says `UNCACHED` in the place of its cache."""
        self.verify()
        for row in self.rows:
            if row.reason == UNCACHED:
                module = importlib.import_module(row.owner)
                self.replace(module, row.name, inspect.unwrap(getattr(module, row.name)))

    def subclass(self, ours: type) -> Any:
        """Return a subclass of an engine's class, if all that it overrides has a row."""
        self.verify()
        for name in vars(ours):
            if not name.startswith(("__", "_abc_")) and hasattr(ours.__base__, name):
                self._require_row(ours, name)
        return ours

    def _require_row(self, owner: object, name: str) -> None:
        """Another owner's row of that name proves nothing about this one's."""
        self.verify()
        rows = [row for row in self.rows if fnmatch.fnmatchcase(name, row.name)]
        if any(row.covers(owner) for row in rows):
            return
        # An engine may put an object of another class in a part's place, as it does on a CPU.
        is_object, kind = not isinstance(owner, type | ModuleType), type(owner)
        if not is_object or all(hasattr(kind, name) and row.fault_in(kind) for row in rows):
            whose = f"{self._product}'s {getattr(kind if is_object else owner, '__name__', '')}"
            raise ConfigError(f"kvseal has no row for its change to {whose}.{name}")


def nothing(*_: object, **__: object) -> None:
    """Stands in for a function that must not run."""


def _has(owner: object, name: str) -> bool:
    if "*" in name:
        return bool(fnmatch.filter(vars(owner), name))
    return hasattr(owner, name) or (isinstance(owner, type) and _has_field(owner, name))


def _has_field(kind: type, name: str) -> bool:
    """Whether a class's objects will have a name: it declares it, or a method sets it."""
    for base in kind.__mro__:
        if name in inspect.get_annotations(base):
            return True
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
            # Disassembling is slow, and few methods so much as mention the name.
            steps = dis.get_instructions(method) if name in method.__code__.co_names else ()
            if any((step.opname, step.argval) == ("STORE_ATTR", name) for step in steps):
                return True
    return False
