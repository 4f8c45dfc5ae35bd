"""The table in docs/models.md. `python -m tests.conformance.models` writes it anew.

Each engine's tests list their `MODELS` in a module `models`, which imports no engine.
"""

import importlib
import re
from dataclasses import dataclass
from typing import Literal

from devcluster.setup.cache import CHECKOUT

PAGE = CHECKOUT / "docs" / "models.md"
ENGINES = {"SGLang": "tests.sglang.models", "vLLM": "tests.vllm.models"}
STAND_IN = (
    "tests/conformance/kinds.py::"
    "test_a_hit_from_the_store_gives_the_same_answer_and_only_in_its_boundary"
)
HEADINGS = ("Models", "Engine", "State", "Served", "With a store", "Tested", "Note")
TABLE = re.compile(rf"^\| {HEADINGS[0]} \|.*\n(\|.*\n)*", re.MULTILINE)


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


def page():
    rows = [HEADINGS, ["---"] * len(HEADINGS), *(one.cells(engine) for engine, one in models())]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return TABLE.sub(lambda _: table, PAGE.read_text(), count=1)


if __name__ == "__main__":
    PAGE.write_text(page())
