"""What the core's hooks use of vLLM has a row, so that a release which moves it does not start."""

import ast
from pathlib import Path

import pytest

from kvseal.engines.vllm import patches

FILES = ("batching", "connector", "scheduler", "side_caches", "tracker")
# The names that those files give to vLLM's objects.
CLASSES = {
    "Scheduler": {"scheduler", "_scheduler"},
    "Request": {"request"},
    "SchedulerOutput": {"output", "scheduler_output"},
}


@pytest.mark.parametrize("kind", CLASSES)
def test_each_attribute_that_is_used_has_a_row(kind):
    trees = (ast.parse(Path(patches.__file__).with_stem(name).read_text()) for name in FILES)
    used = {
        node.attr
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and ast.unparse(node.value).rpartition(".")[2] in CLASSES[kind]
    }
    rows = [*patches.SCHEDULER.rows, *patches.CONNECTOR.rows]
    assert used
    assert used - {row.name for row in rows if row.owner.endswith(f":{kind}")} == set()
