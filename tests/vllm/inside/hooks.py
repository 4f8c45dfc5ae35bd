"""A release that has moved what kvseal hooks does not start, and says what is missing."""

import inspect

import pytest
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager, backend_outlines

from kvseal.engines.vllm import resolved, scheduler
from tests.conformance.renaming import rename_field
from tests.vllm.inside.core import Core, config, refusal


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (StructuredOutputManager, "grammar_init"),
        (backend_outlines, "get_outlines_cache"),
        (Scheduler, "update_from_output"),
    ],
)
def test_a_function_that_has_moved_stops_the_start_by_name(monkeypatch, owner, name):
    for base in owner.__mro__ if inspect.isclass(owner) else [owner]:
        if name in vars(base):
            monkeypatch.delattr(base, name)
    assert name in refusal(Core, False)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (EncoderCacheManager, "freeable"),
        (MultiModalFeatureSpec, "identifier"),
        *((Request, name) for name in scheduler.REQUEST_FIELDS),
    ],
)
def test_a_field_that_has_moved_stops_the_start_by_name(monkeypatch, owner, name):
    rename_field(monkeypatch, owner, name)
    assert name in refusal(Core, False)


def test_a_switch_for_cascade_attention_under_another_name_stops_the_start(monkeypatch):
    model = config().model_config
    monkeypatch.delattr(type(model), "disable_cascade_attn", raising=False)
    vars(model).pop("disable_cascade_attn", None)
    assert not resolved._cascades(model)
    vars(model)["use_cascade_attn"] = True
    with pytest.raises(AttributeError, match="disable_cascade_attn"):
        resolved._cascades(model)
