"""Grammars in the real scheduler. Its model has no tokenizer, so each test lends it a back end."""

from concurrent.futures import Future

import pytest
from jsonschema import Draft202012Validator
from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend
from transformers import AutoTokenizer

from kvseal.engines.grammars import pace
from kvseal.engines.sglang import intake
from kvseal.engines.sglang.grammars import Grammars
from tests.sglang.inside.core import ENV, VOCABULARY, tokens

ANYTHING = "[^\\n]*"


@pytest.fixture
def compiled(monkeypatch):
    """Each regex that SGLang has given to xgrammar."""
    seen, dispatch = [], XGrammarGrammarBackend.dispatch_regex

    def noting(backend, regex):
        seen.append(regex)
        return dispatch(backend, regex)

    monkeypatch.setattr(XGrammarGrammarBackend, "dispatch_regex", noting)
    return seen


def lend_backend(core, monkeypatch):
    scheduler, manager = core.scheduler, core.scheduler.grammar_manager
    tokenizer = AutoTokenizer.from_pretrained(ENV["MODEL"])
    monkeypatch.setattr(manager, "grammar_backend", XGrammarGrammarBackend(tokenizer, VOCABULARY))
    if core.sealed:
        stock = type(manager).process_req_with_grammar.__get__(manager)
        monkeypatch.setattr(manager, "process_req_with_grammar", stock)
        monkeypatch.setattr(scheduler, "grammars", Grammars(manager, lambda: core.now))
        monkeypatch.setattr(scheduler.supervisor, "followers", [scheduler.grammars.cache.follow])
        core.tick()


def compilations(core, compiled, tenants):
    counts = []
    for at, tenant in enumerate(tenants):
        compiled.clear()
        core.run(f"grammar {at}", tokens(3), tenant, regex=ANYTHING)
        counts.append(len(compiled))
    return counts


def test_a_grammar_is_compiled_once_for_each_boundary(core, compiled, monkeypatch):
    lend_backend(core, monkeypatch)
    assert compilations(core, compiled, ["acme", "acme", "zephyr"]) == [1, 0, 1]


def test_a_stock_core_gives_one_tenant_anothers_compiled_grammar(stock, compiled, monkeypatch):
    lend_backend(stock, monkeypatch)
    assert compilations(stock, compiled, ["acme", "acme", "zephyr"]) == [1, 0, 0]


def test_a_hit_takes_the_path_on_which_the_ranks_agree(core, compiled, monkeypatch):
    lend_backend(core, monkeypatch)
    compilations(core, compiled, ["acme"])
    manager, queued = core.scheduler.grammar_manager, []
    agree = manager.get_ready_grammar_requests

    def noting():
        queued.extend(one.grammar for one in manager.grammar_queue)
        return agree()

    monkeypatch.setattr(manager, "get_ready_grammar_requests", noting)
    core.run("hit", tokens(3), regex=ANYTHING)
    assert [type(one) for one in queued] == [Future]


@pytest.mark.parametrize("change", [{"generation": 1}, {"enabled": False}, {"ttl": 60}])
def test_an_idle_core_drops_its_grammars(core, compiled, monkeypatch, change):
    lend_backend(core, monkeypatch)
    compilations(core, compiled, ["acme"])
    core.tick(59)
    assert len(core.scheduler.grammars.cache) == 1
    core.follow(**change)
    core.tick(2)
    assert len(core.scheduler.grammars.cache) == 0


def test_a_request_whose_grammar_slows_the_steps_is_ended_and_others_go_on(core, monkeypatch):
    lend_backend(core, monkeypatch)
    for name in ("slow", "other"):
        core.add(name, tokens(3), name, max_tokens=40, regex=ANYTHING)
    core.step_until(lambda: core.sent["slow"])
    matcher = core.requests["slow"].grammar.matcher
    assert matcher.kvseal_pace > 0
    matcher.kvseal_pace = 2 * pace.TENANT_STEP_SECONDS
    core.tick()
    core.drain()
    assert core.endings == {"slow": pace.TOO_SLOW, "other": "length"}


def test_a_tools_pattern_cannot_hold_the_api_process():
    validator = Draft202012Validator({"pattern": "^(a|aa)+$"})
    intake._limit_patterns()
    assert validator.is_valid("aaa")
    # Python's own `re` would take some seconds over it, and ten more letters a hundred times that.
    with pytest.raises(TimeoutError):
        validator.is_valid("a" * 38 + "b")
