import ast
import pkgutil

import pytest

from devcluster.setup.makers import VERSION, WHEELS, makers_package
from kvseal.gate.screening.engines import ROUTES
from tests.gate.classifying import declared_in, unclassified
from tests.gate.rig import BODIES, CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES

pytestmark = pytest.mark.engine

URL = {"url": "https://media.invalid/a.png"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def refused(gate, extra, path=CHAT):
    reply = gate.ask(BODIES[path] | extra, path=path)
    assert reply.status == 400
    assert not gate.engine.received
    return reply.error["message"]


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("name", ["kv_transfer_params", "ec_transfer_params"])
@pytest.mark.parametrize("value", [{"do_remote_decode": True}, {}, "text"])
def test_transfer_parameters_are_refused_wherever_the_engine_reads_them(gate, path, name, value):
    assert refused(gate, {name: value}, path).startswith(f"{name} is refused")
    assert refused(gate, {"vllm_xargs": {name: value}}, path).startswith(f"vllm_xargs.{name} is")


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"request_id": "mine"}, "shares ids"),
        ({"session_id": "mine"}, "shares ids"),
        ({"priority": -1}, "pre-empt"),
        ({"vllm_xargs": {"kv_cache_report_mode": "full"}}, "does not know it"),
        ({"from_a_newer_engine": True}, "does not know it"),
    ],
)
def test_what_the_salt_does_not_cover_is_refused_with_the_reason(gate, path, extra, reason):
    assert reason in refused(gate, extra, path)


@pytest.mark.parametrize(
    ("extra", "place"),
    [
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        ({"chat_template_kwargs": {"max_length": 10**9}}, "chat_template_kwargs.max_length"),
        ({"mm_processor_kwargs": {"fps": 1}}, "mm_processor_kwargs"),
        ({"media_io_kwargs": {"video": {}}}, "media_io_kwargs"),
    ],
)
def test_templates_and_media_settings_are_refused_by_name(gate, extra, place):
    assert refused(gate, extra).startswith(f"{place} is refused")


@pytest.mark.parametrize(
    "extra", [{"previous_input_messages": []}, {"enable_response_messages": 1}]
)
def test_the_engines_own_form_of_messages_is_refused(gate, extra):
    assert "own form of messages" in refused(gate, extra, RESPONSES)


def test_prompt_embeddings_are_refused(gate):
    assert refused(gate, {"prompt_embeds": "AAAA"}, COMPLETIONS).startswith("prompt_embeds is")


@pytest.mark.parametrize(
    "part",
    [
        {"type": "prompt_embeds", "data": "AAAA"},
        {"image_embeds": "AAAA"},
        {"type": "text", "text": "hi", "file": {"file_id": "1"}},
        {"type": "text", "text": "hi", "kv_transfer_params": {}},
    ],
)
def test_a_part_is_judged_by_its_keys_however_it_is_labelled(gate, part):
    messages = [*HELLO["messages"], {"role": "tool", "content": ["see", part]}]
    assert refused(gate, {"messages": messages}).startswith("messages[1].content[1].")


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        (CHAT, {"tools": [TOOL], "tool_choice": TOOL}),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}),
        (COMPLETIONS, {"structured_outputs": {"regex": "a+"}}),
        (RESPONSES, {"tools": [{"type": "function", "name": "f", "strict": True}]}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {}}}}),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "any"}}),
    ],
)
def test_forced_tools_and_structured_output_pass_whole(gate, path, extra):
    assert gate.ask(BODIES[path] | extra, path=path).status == 200
    assert gate.engine.received[0].body.items() >= extra.items()


# By name, since Anthropic's client takes seconds to import.
OFFICIAL = {
    CHAT: "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming",
    COMPLETIONS: "openai.types.completion_create_params:CompletionCreateParamsStreaming",
    RESPONSES: "openai.types.responses.response_create_params:ResponseCreateParamsStreaming",
    "/v1/embeddings": "openai.types:EmbeddingCreateParams",
    MESSAGES: "anthropic.types.message_create_params:MessageCreateParamsStreaming",
}


@pytest.mark.parametrize(
    ("engine", "path"),
    [(engine, path) for engine in ROUTES for path in OFFICIAL if path in ROUTES[engine].served],
)
def test_the_gate_knows_every_field_of_the_official_clients(engine, path):
    fields, rules = pkgutil.resolve_name(OFFICIAL[path]), ROUTES[engine].served[path].rules
    sent_as_headers = {"workspace_id", "user_profile_id"}
    assert fields.__annotations__.keys() - sent_as_headers <= rules.keys()


# vLLM's request models, by the route that takes them.
MODELS = {
    CHAT: "ChatCompletionRequest",
    COMPLETIONS: "CompletionRequest",
    RESPONSES: "ResponsesRequest",
    MESSAGES: "AnthropicMessagesRequest",
    "/v1/messages/count_tokens": "AnthropicCountTokensRequest",
    "/tokenize": "TokenizeChatRequest TokenizeCompletionRequest",
    "/detokenize": "DetokenizeRequest",
    "/v1/embeddings": """
        EmbeddingCompletionRequest EmbeddingChatRequest EmbeddingBatchChatRequest
        EmbeddingChatInputRequest EmbeddingBatchChatInputRequest
    """,
    "/v1/score": """
        ScoreDataRequest ScoreQueriesDocumentsRequest ScoreQueriesItemsRequest ScoreTextRequest
    """,
    "/v1/rerank": "RerankRequest",
}


def fields_of(name, classes):
    """With those of its bases."""
    own = {one.target.id for one in classes[name].body if isinstance(one, ast.AnnAssign)}
    bases = {ast.unparse(base) for base in classes[name].bases} & classes.keys()
    inherited = (fields_of(base, classes) for base in bases)
    return {one for one in own if one[0] != "_"}.union(*inherited) - {"field_names"}


@pytest.mark.parametrize(
    "version",
    [one if one == VERSION else pytest.param(one, marks=pytest.mark.wide) for one in WHEELS],
)
def test_the_gate_knows_every_route_and_field_of_the_makers_vllm(version):
    """test_real_engine.py does the same for the one that serves."""
    folder = makers_package(version) / "vllm" / "entrypoints"
    parts = (
        one for file in folder.rglob("protocol.py") for one in ast.parse(file.read_text()).body
    )
    classes = {one.name: one for one in parts if isinstance(one, ast.ClassDef)}
    unknown = {
        (path, field)
        for path, names in MODELS.items()
        for name in names.split()
        for field in fields_of(name, classes) - ROUTES["vllm"].served[path].rules.keys()
    }
    assert "cache_salt" in fields_of("RerankRequest", classes)
    assert (unknown, unclassified("vllm", declared_in(folder))) == (set(), set())


def test_a_null_media_key_does_not_reach_the_engine_which_goes_by_presence(gate):
    gate.ask({"messages": [{"role": "user", "content": [{"text": "hi", "image_url": None}]}]})
    assert gate.engine.received[0].body["messages"][0]["content"] == [{"text": "hi"}]


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        (CHAT, {"messages": None}),
        (CHAT, {"messages": []}),
        (CHAT, {"messages": "hello"}),
        (CHAT, {"messages": ["hello"]}),
        (CHAT, {"messages": [{"content": {"image_url": URL}}]}),
        (CHAT, {"messages": [{"content": [{"text": URL}]}]}),
        (CHAT, {"vllm_xargs": "kv_transfer_params"}),
        (COMPLETIONS, {"prompt": {"prompt_embeds": "AAAA"}}),
        (COMPLETIONS, {"prompt": []}),
        (COMPLETIONS, {"prompt": [[1.5]]}),
    ],
)
def test_a_value_of_the_wrong_shape_is_a_400_that_names_it(gate, path, extra):
    assert refused(gate, extra, path).startswith(next(iter(extra)))


def test_a_conversation_with_tools_passes_whole(gate):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    body = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "kv_transfer_params?"}]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "42"},
        ],
        "tools": [TOOL],
        "tool_choice": "auto",
        "response_format": {"type": "json_object"},
        "chat_template_kwargs": {"enable_thinking": False},
        "max_tokens": None,
    }
    assert gate.ask(body).status == 200
    assert gate.engine.received[0].body.items() >= body.items()


def test_nulls_and_fields_that_the_engine_ignores_are_left_out(gate):
    gate.ask(HELLO | {"user": "ada", "store": False, "kv_transfer_params": None, "new": None})
    assert gate.engine.received[0].body.keys() == {*HELLO, "cache_salt"}
