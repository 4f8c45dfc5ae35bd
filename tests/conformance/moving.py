"""Makes an engine look as it would in a release that had moved what kvseal patches."""

import fnmatch
import inspect
import pkgutil

import pytest

from kvseal.core.errors import ConfigError
from kvseal.engines.patches import PatchTable


def tables_in(module):
    return [one for one in vars(module).values() if isinstance(one, PatchTable)]


def each_row_stops_the_start(table):
    table.verify()
    for row in (row for row in table.rows if row.target[0] != "+"):
        owner = pkgutil.resolve_name(row.owner if ":" in row.owner else f"{row.owner}:")
        if row.name in ("__init__", "__repr__"):  # every class has these
            changes = [take_other_parameters]
        else:
            changes = [move] if row.parameters in (None, ["..."]) else [move, take_other_parameters]
        for change in changes:
            alone = PatchTable("engine", {row.owner: {row.target: row.reason}})
            with pytest.MonkeyPatch.context() as monkeypatch:
                for name in fnmatch.filter(vars(owner), row.name) or [row.name]:
                    change(monkeypatch, owner, name)
                with pytest.raises(ConfigError, match="lacks a hook that kvseal needs") as refusal:
                    alone.verify()
            fault = "is missing" if change is move else "now takes (something_else)"
            assert f"{row.target} {fault}" in str(refusal.value)


def take_other_parameters(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda something_else: None)


def move(monkeypatch, owner, name):
    """Rename a function, a constant, or a field that a class declares or its methods set."""
    if inspect.ismodule(owner):
        monkeypatch.delitem(vars(owner), name, raising=False)
        # vLLM's module of variables makes them on demand.
        monkeypatch.delitem(vars(owner).get("environment_variables", {}), name, raising=False)
        return
    for base in (owner if inspect.isclass(owner) else type(owner)).__mro__[:-1]:
        if name in inspect.get_annotations(base):
            monkeypatch.delitem(base.__annotations__, name)
        if name in vars(base):
            monkeypatch.delattr(base, name)
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
            if name in method.__code__.co_names:
                names = tuple("moved" if one == name else one for one in method.__code__.co_names)
                monkeypatch.setattr(method, "__code__", method.__code__.replace(co_names=names))
