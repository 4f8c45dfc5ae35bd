"""Grammars in the real scheduler, and their trial with vLLM's own validation and back ends."""

import importlib.util
import inspect
import sys
import time

import pytest
import vllm
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from xgrammar import GrammarCompiler

from kvseal.engines.grammars import compilers, metrics, pace, trial
from kvseal.engines.vllm import side_caches, trials
from tests.vllm import mounts
from tests.vllm.inside.core import ENV, Core, config, request

ANYTHING = "[^\\n]*"


def constrained(name, tenant="acme", max_tokens=1):
    wanted = StructuredOutputsParams(regex=ANYTHING)
    wanted._backend = "xgrammar"
    return request(name, range(5), tenant, max_tokens, structured_outputs=wanted)


def compilations(core, name, tenant="acme"):
    before = metrics.COMPILATIONS._value.get()
    core.submit(constrained(name, tenant))
    core.drain()
    assert core.endings[name] == "length"
    return metrics.COMPILATIONS._value.get() - before


def test_a_grammar_is_compiled_once_for_each_boundary():
    core = Core(False)
    tenants = ["acme", "acme", "zephyr"]
    assert [compilations(core, str(at), one) for at, one in enumerate(tenants)] == [1, 0, 1]


def test_a_stock_core_gives_one_tenant_anothers_compiled_grammar(monkeypatch):
    monkeypatch.setattr(GrammarCompiler, "__init__", inspect.unwrap(GrammarCompiler.__init__))
    manager, sizes = Core(False, sealed=False).scheduler.structured_output_manager, []
    for tenant in ("acme", "zephyr"):
        manager.grammar_init(made := constrained(tenant, tenant))
        made.structured_output_request._grammar.result()
        backend = getattr(manager, "backend", None) or manager.backends["xgrammar"]
        sizes.append(compilers.cached_bytes(backend))
    assert sizes[0] == sizes[1] > 0


def test_a_repeat_is_a_hit_in_a_compiler_that_no_other_boundary_has():
    core = Core(False)
    for tenant in ("acme", "zephyr"):
        compilations(core, tenant, tenant)
    ours, theirs = (entry.value for entry in core.scheduler.grammars.cache._entries.values())
    assert ours.compiler is not theirs.compiler
    assert (held := compilers.cached_bytes(ours)) > 0
    compilations(core, "again")
    assert compilers.cached_bytes(ours) == held
    assert compilers.cached_bytes(core.scheduler.grammars._backends["xgrammar"]) == 0


@pytest.mark.parametrize("change", [{"generation": 1}, {"enabled": False}, {"ttl": 60}])
def test_an_idle_core_drops_its_grammars(change):
    core = Core(False)
    compilations(core, "a")
    cache = core.scheduler.grammars.cache
    cache._clock = lambda: time.monotonic() + 61
    core.scheduler.answer("tick")
    assert len(cache) == 1
    mounts.set_policy(ENV, **change)
    core.scheduler.answer("tick")
    assert len(cache) == 0


def test_a_request_whose_grammar_slows_the_steps_is_ended_and_others_go_on(asynchronous):
    core = Core(asynchronous)
    slow, _ = (core.submit(constrained(name, name, max_tokens=20)) for name in ("slow", "other"))
    while not core.tokens["slow"]:
        core.step()
    matcher = slow.structured_output_request.grammar.matcher
    assert matcher.kvseal_pace > 0
    matcher.kvseal_pace = 2 * pace.TENANT_STEP_SECONDS
    core.settle()
    assert core.endings == {"slow": "error", "other": "length"}


@pytest.mark.parametrize(
    ("fields", "backend"),
    [
        ({"json": {"type": "string", "maxLength": 100}}, "xgrammar"),
        ({"json": {"type": "integer", "multipleOf": 2}}, "guidance"),
        ({"choice": ["a", "b"]}, "xgrammar"),
        ({"json_object": True}, "xgrammar"),
    ],
)
def test_a_trial_validates_compiles_and_walks_under_each_cap_in_turn(fields, backend):
    caps, grammar = [], trials._fields(StructuredOutputsParams(**fields))
    changes = trial.try_out(trials.Compiler(config()), grammar, caps.append)
    assert changes["_backend"] == backend
    assert caps[:2] == [trial.FULL, trial.QUICK]


def test_a_grammar_that_went_round_its_trial_is_refused(monkeypatch):
    for owner, name in (
        (AsyncLLM, "add_request"),
        (SamplingParams, "_validate_structured_outputs"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    trials.install()
    made = config()
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a"))
    with pytest.raises(VLLMValidationError, match="has not been tried"):
        params.verify(made.model_config, None, made.structured_outputs_config, None)


def test_a_tool_parser_remembers_no_tenants_schemas():
    def caches():
        module = sys.modules.get("vllm.parser.response_template_grammar")
        return (
            [one for one in vars(module).values() if hasattr(one, "cache_info")] if module else []
        )

    if found := importlib.util.find_spec("vllm.parser.response_template_grammar"):
        importlib.import_module(found.name)
    assert bool(caches()) == (vllm.__version_tuple__ >= (0, 35))
    side_caches.forget_tools()
    assert not caches()
