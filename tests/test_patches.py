"""The patch table by itself. Each engine's own tests move every one of its rows."""

import sys
from types import ModuleType

import pytest

from kvseal.core.errors import ConfigError
from kvseal.engines.patches import PatchTable


@pytest.fixture
def pool(monkeypatch):
    class Pool:
        def __init__(self):
            self.size = 4

        def free(self, blocks, order=None):
            return blocks

    monkeypatch.setitem(sys.modules, "an_engine", module := ModuleType("an_engine"))
    module.Pool = Pool
    return Pool


def table(target):
    return PatchTable("Engine", {"an_engine:Pool": {target: "tells the ledger"}})


@pytest.mark.parametrize(
    "target",
    ["free(self, blocks, order)", "free(self, ...)", "free(self, blocks, order?, first?)", "size"],
)
def test_a_row_that_matches_is_verified_and_can_be_replaced(pool, target):
    table(target).replace(pool, name := target.partition("(")[0], 9)
    assert getattr(pool, name) == 9


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("free(self, blocks)", "now takes (self, blocks, order)"),
        ("free(self, order, ...)", "now takes (self, blocks, order)"),
        ("free(self, blocks, order, first, ...)", "now takes (self, blocks, order)"),
        ("size(self)", "is no longer a function"),
        ("release(...)", "is missing"),
    ],
)
def test_a_row_that_does_not_match_is_refused_with_its_name_and_reason(pool, target, fault):
    with pytest.raises(ConfigError) as refusal:
        table(target).wrap(pool, target.partition("(")[0], print)
    assert f"an_engine.Pool.{target} {fault}. kvseal tells the ledger" in str(refusal.value)


def test_nothing_is_replaced_or_overridden_without_a_row(pool):
    with pytest.raises(ConfigError, match=r"no row for its change to Engine's Pool\.free"):
        table("size").wrap(pool(), "free", print)
    with pytest.raises(ConfigError, match=r"no row for its change to Engine's Ours\.free"):
        table("size").subclass(type("Ours", (pool,), {"free": print, "our_own": print}))


def test_a_wrapper_is_given_the_function_whether_on_a_class_or_on_one_object(pool):
    patches, one = table("free(self, ...)"), pool()
    patches.wrap(one, "free", lambda free, blocks: free([*blocks, "object"]))
    patches.wrap(pool, "free", lambda free, own, blocks: free(own, [*blocks, "class"]))
    assert (one.free([]), pool().free([])) == (["object"], ["class"])


def test_a_row_speaks_for_its_owner_alone_and_an_object_of_another_class_must_fit_it(pool):
    patches = table("free(self, blocks, order)")
    alike = type("Alike", (), {"free": pool.free})
    unlike = type("Unlike", (), {"free": lambda self, other: None})
    for owner in (type("Derived", (pool,), {}), alike()):
        patches.wrap(owner, "free", print)
    for owner in (alike, unlike(), sys.modules["an_engine"]):
        with pytest.raises(ConfigError, match="has no row"):
            patches.replace(owner, "free", print)
