"""The table at docs/resources.md#models, which `make generate` writes.

Each engine's tests list their `MODELS` in a module `models`, which imports no engine.
"""

import importlib
from dataclasses import dataclass
from typing import Literal

ENGINES = {"SGLang": "tests.sglang.models", "vLLM": "tests.vllm.models"}
STAND_IN = (
    "tests/conformance/kinds.py::"
    "test_a_hit_from_the_store_gives_the_same_answer_and_only_in_its_boundary"
)
HEADINGS = ("Models", "Engine", "State", "Served", "With a store", "Tested", "Note")


@dataclass(frozen=True)
class Model:
    names: str
    """As users know them."""
    state: str
    how: Literal["live", "stand-in", "refused"]
    store: Literal["yes", "unused", "refused"] = "yes"
    test: str = ""
    """The test that shows it, as PATH::NAME."""
    note: str = ""
    """A limit, or the reason for a refusal."""

    def cells(self, engine):
        if self.how == "refused":
            return self.names, engine, self.state, "No", "", "", self.note
        tested = f"[{self.how.capitalize()}](../{self.test.partition('::')[0]})"
        return self.names, engine, self.state, "Yes", self.store.capitalize(), tested, self.note


def models():
    """Each with its engine. Those that are refused come last."""
    found = [
        (e, one) for e, name in ENGINES.items() for one in importlib.import_module(name).MODELS
    ]
    return sorted(found, key=lambda pair: pair[1].how == "refused")


def rows():
    return [one.cells(engine) for engine, one in models()]
