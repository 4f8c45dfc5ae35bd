"""No grammar stops a live engine, and none is compiled for one boundary and used by another.

A subclass gives the `ways` in which its engine takes a grammar.
"""

import contextlib
import json
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from tests.conformance.steps import apply
from tests.vllm.pod import signed, tokens

TURNS = [{"role": "user", "content": "hi"}]
# It overflows xgrammar's stack.
DEEP = "(" * 30_000 + "a" + ")" * 30_000
CRASHING = {"type": "object", "properties": {"a": {"type": "string", "pattern": DEEP}}}
GROWING = {"type": "array", "minItems": 100_000_000}
TOO_COSTLY = "too much time, memory or stack"
SPARE_BYTES = 1 << 30


class Line(BaseModel):
    text: str = Field(max_length=100)
    count: int | None = None


class Order(BaseModel):
    lines: list[Line]
    parts: list["Order"] = []


def chat(**fields):
    return "/v1/chat/completions", {"messages": TURNS, "max_tokens": 2, **fields}


def completion(**fields):
    return "/v1/completions", {"prompt": "hi", "max_tokens": 2, **fields}


def response(**fields):
    return "/v1/responses", {"input": "hi", "max_output_tokens": 16, **fields}


def message(**fields):
    return "/v1/messages", {"messages": TURNS, "max_tokens": 2, **fields}


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def tag(schema):
    return {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": schema}}


def tools(schema):
    function = {"name": "f", "parameters": schema, "strict": True}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


# Each makes a request of a schema whose field `a` has a pattern, or of that pattern.
WAYS = {
    "chat": lambda schema: chat(response_format=json_format(schema)),
    "structural tag": lambda schema: chat(response_format=tag(schema)),
    "completions": lambda schema: completion(response_format=json_format(schema)),
    "responses": lambda schema: response(
        text={"format": {"type": "json_schema", "name": "a", "schema": schema}}
    ),
    "messages": lambda schema: message(
        output_config={"format": {"type": "json_schema", "schema": schema}}
    ),
}


def pattern_of(schema):
    return schema["properties"]["a"]["pattern"]


def ebnf_of(schema):
    return "root ::= " + pattern_of(schema).replace("a", '"a"')


def with_pattern(pattern):
    return {"type": "object", "properties": {"a": {"type": "string", "pattern": pattern}}}


def send(engine, salt, request, **more):
    path, body = request
    return engine.request(path, body | {"cache_salt": salt} | more)


def work(engine):
    return (
        engine.metric("kvseal_grammar_trials_total"),
        engine.metric("kvseal_grammar_compilations_total"),
    )


def cost(engine, salt, request):
    """How many trials and how many compilations it took."""
    before = work(engine)
    status, text = send(engine, salt, request)
    assert status == 200, text
    return tuple(after - earlier for after, earlier in zip(work(engine), before, strict=True))


def _family(pid):
    children = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(file.read_text().rpartition(")")[2].split()[1]) == pid:
                children.append(int(file.parent.name))
    return [pid, *(one for child in children for one in _family(child))]


@contextlib.contextmanager
def memory_capped(pid):
    """For a process and all below it, so that a guard which fails does not cost the machine."""
    limits = {}
    for one in _family(pid):
        with contextlib.suppress(OSError):  # a trial's child may just have ended
            in_use = int(Path(f"/proc/{one}/statm").read_text().split()[5]) * resource.getpagesize()
            limits[one] = _, hard = resource.prlimit(one, resource.RLIMIT_DATA)
            resource.prlimit(one, resource.RLIMIT_DATA, (in_use + SPARE_BYTES, hard))
    yield
    for one, before in limits.items():
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(one, resource.RLIMIT_DATA, before)


class Grammars:
    @pytest.fixture
    def capped(self, engine):
        with memory_capped(engine.process.pid):
            yield engine

    def test_a_grammar_that_would_crash_the_engine_gets_400_however_it_arrives(
        self, capped, salt, way
    ):
        status, text = send(capped, salt, way(with_pattern("(a)")))
        assert status == 200, text
        for stream in (False, True):
            status, text = send(capped, salt, way(CRASHING), stream=stream)
            assert status == 400, text[:500]
        assert capped.complete(tokens(9), salt)

    def test_others_are_served_while_one_tenant_sends_explosive_schemas(self, capped, env, salt):
        schemas = [GROWING, CRASHING, GROWING | {"title": "again"}]
        with ThreadPoolExecutor(len(schemas)) as pool:
            flood = [pool.submit(send, capped, salt, WAYS["chat"](one)) for one in schemas]
            other = signed(env, "bystander")
            assert send(capped, other, WAYS["chat"]({"type": "null"}))[0] == 200
        assert [one.result()[0] for one in flood] == [400] * len(schemas)
        assert TOO_COSTLY in flood[1].result()[1]

    def test_an_ordinary_schema_is_enforced(self, engine, salt):
        assert send(engine, salt, WAYS["chat"](Order.model_json_schema()))[0] == 200
        request = WAYS["completions"]({"enum": ["yes", "no"]})
        for _ in ("compiled", "kept"):
            text = json.loads(send(engine, salt, request, max_tokens=20)[1])["choices"][0]["text"]
            assert json.loads(text) in ("yes", "no")

    def test_a_grammar_is_tried_and_compiled_once_for_each_boundary(self, engine, env, salt):
        request = WAYS["chat"](with_pattern("once"))
        assert cost(engine, salt, request) == (1, 1)
        assert cost(engine, salt, request) == (0, 0)
        assert cost(engine, salt, WAYS["completions"](with_pattern("once"))) == (0, 0)
        assert cost(engine, signed(env, "another"), request) == (1, 1)

    def test_the_switch_ends_grammars_and_verdicts(self, engine, env, salt):
        request = WAYS["chat"](with_pattern("switch"))
        cost(engine, salt, request)
        apply(engine, env, enabled=False)
        assert [cost(engine, salt, request) for _ in range(2)] == [(1, 1), (1, 1)]
        apply(engine, env)
        assert [cost(engine, salt, request) for _ in range(2)] == [(1, 1), (0, 0)]

    def test_a_purge_ends_grammars_and_verdicts(self, engine, env, tenant, salt):
        request = WAYS["chat"](with_pattern("purge"))
        cost(engine, salt, request)
        apply(engine, env, generation=1)
        assert cost(engine, salt, request) == (1, 1)
        assert cost(engine, signed(env, tenant, generation=1), request) == (1, 1)

    def test_an_invalid_grammar_gets_400_in_place_of_a_stream(self, engine, salt):
        status, text = send(engine, salt, WAYS["chat"](with_pattern("(Zebra")), stream=True)
        assert status == 400, text
        assert "Zebra" not in engine.log.read_text()

    def test_a_grammar_that_xgrammar_warns_of_is_served_and_not_quoted(self, engine, salt):
        status, text = send(engine, salt, WAYS["chat"](with_pattern("Yak^a")))
        assert status == 200, text
        log = engine.log.read_text()
        assert ("Yak" in log, "regex_converter" in log) == (False, False)

    def test_settings_that_would_stall_a_step_get_400(self, engine, salt):
        status, text = send(engine, salt, completion(stop_token_ids=[1] * 2000))
        assert (status, "stop_token_ids may have" in text) == (400, True)
