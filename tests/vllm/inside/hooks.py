"""A release that has moved what kvseal hooks does not start, and says what is missing."""

import pytest
import vllm

from kvseal.engines.grammars.patches import REHEARSAL, XGRAMMAR
from kvseal.engines.patches import Patch
from kvseal.engines.vllm import patches, resolved
from tests.conformance.moving import each_row_stops_the_start, tables_in
from tests.vllm.inside.core import Core, config, refusal

# Each is of one release alone.
OLDER = {patches.RUNNER_V1, patches.RECURRENT_V1}
ABSENT = OLDER if vllm.__version_tuple__ >= (0, 35) else {patches.TOOL_PARSERS}
ABSENT |= {patches.CHECKPOINTS} if vllm.__version_tuple__ < (0, 36) else set()


def test_each_row_that_is_missing_or_has_another_signature_stops_the_start_by_name():
    for table in {*tables_in(patches), XGRAMMAR, REHEARSAL} - ABSENT:
        each_row_stops_the_start(table)


@pytest.mark.parametrize("name", ["SCHEDULER", "GRAMMARS", "WORKER", "RUNNER_V2", "CONNECTOR"])
def test_a_core_does_not_start_until_each_of_its_tables_is_verified(monkeypatch, name):
    table = getattr(patches, name)
    monkeypatch.setattr(table, "rows", [Patch("vllm", "moved(self)", "needs it"), *table.rows])
    monkeypatch.setattr(table, "_verified", False)
    assert "vllm.moved(self) is missing" in refusal(Core, False, store=True)


def test_a_switch_for_cascade_attention_under_another_name_stops_the_start(monkeypatch):
    model = config().model_config
    monkeypatch.delattr(type(model), "disable_cascade_attn", raising=False)
    vars(model).pop("disable_cascade_attn", None)
    assert not resolved._cascades(model)
    vars(model)["use_cascade_attn"] = True
    with pytest.raises(AttributeError, match="disable_cascade_attn"):
        resolved._cascades(model)
