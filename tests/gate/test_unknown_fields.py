"""Fields that the gate has no rule for, against a schema such as a newer engine would serve."""

import asyncio
import json
import logging

import pytest

from kvseal.gate.refusal import Refusal
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.fields import known_fields
from kvseal.gate.screening.workers import INLINE_BYTES, Workers
from tests.gate.rig import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, started
from tests.support.processes import eventually


def named(name):
    return {"$ref": f"#/components/schemas/{name}"}


def posted(name):
    return {"post": {"requestBody": {"content": {"application/json": {"schema": named(name)}}}}}


def listed(*kinds):
    return {"anyOf": [{"type": "string"}, {"type": "array", "items": {"oneOf": kinds}}]}


SCHEMA = json.dumps(
    {
        "paths": {CHAT: posted("Chat"), "/health": {"get": {}}},
        "components": {
            "schemas": {
                "Chat": {"properties": {"messages": listed(named("Turn")), "new_knob": {}}},
                "Turn": {"properties": {"content": listed(named("Part")), "weight": True}},
                "Part": {"properties": {"text": {}, "content": listed(named("Part"))}},
            }
        },
    }
).encode()
MADE_UP = "a_clients_secret"
BOTH = pytest.mark.parametrize("engine", ROUTES)


def screened(body, engine="vllm", path=CHAT, schema=SCHEMA, pass_fields=(), aliases=None):
    async def run():
        workers = Workers(engine, frozenset(), frozenset(pass_fields), aliases)
        workers.learn(schema)
        try:
            data = bytearray(json.dumps(body).encode())
            return await workers.screen(ROUTES[engine].served[path], data, "acme")
        finally:
            await workers.close()

    return asyncio.run(run())


def forwarded(result):
    body = json.loads(result.salted("salt"))
    assert body.pop("cache_salt") == "salt"
    return body


def refusal(*args, **kwargs):
    with pytest.raises(Refusal) as caught:
        screened(*args, **kwargs)
    return caught.value


def said(**more):
    return {"messages": [{"role": "user", "content": "hi", **more}]}


def test_a_schema_gives_each_routes_fields_through_unions_lists_and_recursion():
    known = known_fields(SCHEMA, [CHAT, "/health", COMPLETIONS])
    assert known["/health"] == known[COMPLETIONS] == set()
    assert {"new_knob", "messages.weight", "messages.content.content.content.text"} < known[CHAT]
    assert not {"weight", "messages.text", "messages.new_knob"} & known[CHAT]


@BOTH
def test_a_field_that_the_engine_does_not_know_is_left_out_and_counted(engine):
    part = {"type": "text", "text": "hi"}
    body = said(id=7, content=[part | {"weight": 1}]) | {MADE_UP: {}, "unused": None}
    result = screened(body, engine)
    assert (forwarded(result), result.dropped) == (said(content=[part]), 3)


@BOTH
@pytest.mark.parametrize(
    ("extra", "field"), [({"new_knob": 0}, "new_knob"), (said(weight=1), "messages.weight")]
)
def test_a_field_that_the_engine_knows_passes_only_if_the_owner_lists_it(engine, extra, field):
    refused = refusal(HELLO | extra, engine, pass_fields=["weight", "messages.new_knob"])
    assert (refused.status, refused.code, refused.field) == (400, "unsupported_parameter", field)
    assert "gate.passFields" in str(refused)
    result = screened(HELLO | extra, engine, pass_fields=[field])
    assert (forwarded(result), result.dropped) == (HELLO | extra, 0)


def test_a_document_in_a_tools_result_is_left_out_as_vllm_would_skip_it():
    def found(*blocks):
        return said(content=[{"type": "tool_result", "content": [*blocks]}])

    text = {"type": "text", "text": "hi"}
    document = {"type": "document", "source": {"type": "url", "url": "https://docs.invalid/a"}}
    result = screened(found(document, text), path=MESSAGES)
    assert (forwarded(result), result.dropped) == (found(text), 1)
    assert refusal(said(content=[document]), path=MESSAGES).field == "messages.content.type"


def test_a_listed_field_passes_though_the_schema_lacks_it():
    body = HELLO | {"of_a_middleware": 1}
    assert forwarded(screened(body, pass_fields=["of_a_middleware"])) == body


@pytest.mark.parametrize(
    ("engine", "extra", "field"),
    [
        ("vllm", {"kv_transfer_params": {}}, "kv_transfer_params"),
        ("vllm", {"vllm_xargs": {"kv_transfer_params": 1}}, "vllm_xargs.kv_transfer_params"),
        ("vllm", {"vllm_xargs": {"session_id": "a"}}, "vllm_xargs.session_id"),
        ("vllm", {"structured_outputs": {"_backend": "x"}}, "structured_outputs._backend"),
        ("vllm", said(content=[{"file_url": "x"}]), "messages.content.file_url"),
        ("sglang", said(content=[{"file_url": "x"}]), "messages.content.file_url"),
        ("sglang", {"extra_key": "mine"}, "extra_key"),
        ("sglang", {"chat_template_kwargs": {"padding": 1}}, "chat_template_kwargs.padding"),
    ],
)
def test_a_field_that_would_undo_a_promise_is_refused_whatever_is_listed(engine, extra, field):
    assert refusal(HELLO | extra, engine, pass_fields=[field]).field == field


def test_what_one_route_refuses_passes_on_no_other_though_it_is_listed(caplog):
    listed = {"engine": "sglang", "pass_fields": ["input_embeds"]}
    body, newer = HELLO | {"input_embeds": [[0.5]]}, SCHEMA.replace(b"new_knob", b"input_embeds")
    assert forwarded(screened(body, **listed)) == HELLO
    assert refusal(body, schema=newer, **listed).field == "input_embeds"
    assert "would undo a promise: input_embeds" in caplog.text


def test_listing_the_salt_does_not_let_a_client_choose_it():
    body = HELLO | {"cache_salt": "mine"}
    assert forwarded(screened(body, pass_fields=["cache_salt"])) == HELLO


@pytest.mark.parametrize(
    ("engine", "path", "body", "holder"),
    [
        ("vllm", CHAT, HELLO, "vllm_xargs"),
        ("sglang", "/generate", {"text": "a"}, "sampling_params"),
    ],
)
def test_where_the_engine_reads_any_name_a_field_must_be_listed(engine, path, body, holder):
    body = body | {holder: {MADE_UP: 1}}
    refused = refusal(body, engine, path)
    assert (refused.param, refused.field) == (f"{holder}.{MADE_UP}", holder)
    assert forwarded(screened(body, engine, path, pass_fields=[refused.param])) == body


@pytest.mark.parametrize("schema", [None, b"<html>", b"[]", b'{"paths": {}}'])
def test_with_no_schema_an_unknown_field_is_refused_and_the_log_says_why(schema, caplog):
    assert refusal(HELLO | {MADE_UP: 1}, schema=schema).field is None
    assert refusal(said(**{MADE_UP: 1}), schema=schema).field == "messages"
    assert "serves no /openapi.json" in caplog.text


def test_the_log_names_the_engines_fields_that_are_neither_known_nor_listed(caplog):
    caplog.set_level(logging.WARNING)
    screened(HELLO, pass_fields=["new_knob"])
    assert not caplog.text
    screened(HELLO)
    assert caplog.text.endswith("gate.passFields: new_knob\n")


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_an_alias_reaches_the_engine_as_the_served_name(path):
    for asked, served in (("gpt-4o", "smol"), ("other", "other")):
        body = HELLO | {"model": asked, "input": "hi"}
        result = screened(body, path=path, aliases={"gpt-4o": "smol"})
        assert result.model == forwarded(result)["model"] == served


@pytest.mark.engine
def test_a_large_body_meets_the_same_schema_and_settings_in_a_worker():
    large = said(content="a" * INLINE_BYTES) | {"new_knob": 1}
    given = large | {"model": "gpt-4o", MADE_UP: 1}
    result = screened(given, pass_fields=["new_knob"], aliases={"gpt-4o": "smol"})
    assert (forwarded(result), result.dropped) == (large | {"model": "smol"}, 1)
    assert refusal(large).field == "new_knob"


@pytest.mark.engine
def test_a_gate_learns_its_engines_fields_and_records_what_it_left_out_or_refused():
    def line(body):
        request_id = gate.ask(body).headers["X-Request-Id"]
        [found] = eventually(lambda: gate.access_lines(request_id))
        return found["status"], found["droppedFields"], found["field"]

    with started("--pass-field=new_knob", schema=SCHEMA) as gate:
        assert line(said(id=7) | {MADE_UP: 1, "new_knob": 1}) == (200, 2, None)
        assert gate.engine.received[0].body.keys() == {"messages", "new_knob", "cache_salt"}
        assert gate.metric("kvseal_gate_dropped_fields_total", route=CHAT) == 2
        assert line(said(weight=1)) == (400, 0, "messages.weight")
        assert line(HELLO | {"vllm_xargs": {MADE_UP: 1}}) == (400, 0, "vllm_xargs")
        assert MADE_UP not in gate.log_text()
