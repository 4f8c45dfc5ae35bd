"""Changes to an engine."""

import dis
import inspect
from collections.abc import Iterator


def replace(owner: object, name: str, ours: object) -> None:
    """If the engine had renamed what we replace, ours would never be called."""
    getattr(owner, name)
    setattr(owner, name, ours)


def require(owner: object, *names: str) -> None:
    """Check at the start for what we set, override or look for only later.

    A class has a name if its instances will: as a declared field, or one that a method sets.
    """
    for name in names:
        if not (hasattr(owner, name) or (isinstance(owner, type) and name in _fields(owner))):
            getattr(owner, name)


def _fields(kind: type) -> Iterator[str]:
    for base in kind.__mro__:
        yield from inspect.get_annotations(base)
        for method in filter(inspect.isfunction, vars(base).values()):
            steps = dis.get_instructions(inspect.unwrap(method))
            yield from (step.argval for step in steps if step.opname == "STORE_ATTR")
