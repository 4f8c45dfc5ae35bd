"""The gate with `--engine sglang`, before the stand-in. tests/sglang has the real engine."""

import ast

import pytest

from kvseal.gate.limits import LOGPROBS, SEQUENCES
from kvseal.gate.screening.document import dumps
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.screened import screen
from kvseal.gate.screening.workers import INLINE_BYTES
from tests.gate import rig
from tests.gate.classifying import assert_refused, declared_in, unclassified
from tests.gate.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ZEPHYR
from tests.sglang.pod import source

pytestmark = pytest.mark.engine

GENERATE = "/generate"
SERVED = ROUTES["sglang"].served
BODIES = {GENERATE: {"text": "hello"}} | {
    path: body for path, body in rig.BODIES.items() if path in SERVED
}
IMAGE = "data:image/png;base64,AAAA"


@pytest.fixture(scope="module")
def shared_gate():
    with rig.started("--engine", "sglang") as started:
        yield started


def refused(gate, path, extra):
    reply = gate.ask(BODIES[path] | extra, path=path)
    assert reply.status == 400
    assert not gate.engine.received
    return reply.error["message"]


def fields_of(file, name):
    """From the source, since SGLang is in another Python and takes long to import."""
    tree = ast.parse((source() / "srt" / file).read_text())
    model = next((one for one in tree.body if getattr(one, "name", "") == name), None)
    if model is None:
        return fields_of("entrypoints/openai/protocol.py", name)
    own = {one.target.id for one in model.body if isinstance(one, ast.AnnAssign)}
    bases = {ast.unparse(base) for base in model.bases} - {"BaseModel", "msgspec.Struct"}
    return {one for one in own if one[0] != "_"}.union(*(fields_of(file, base) for base in bases))


def test_every_route_in_the_engines_source_is_classified():
    declared = declared_in(source() / "srt" / "entrypoints")
    assert {GENERATE, "/flush_cache", "/api/chat", "/vertex_generate", "/v1/loads"} <= declared
    assert SERVED.keys() <= declared
    assert unclassified("sglang", declared | {"/from_a_newer_engine"}) == {"/from_a_newer_engine"}


@pytest.mark.parametrize(
    ("path", "file", "name"),
    [
        (GENERATE, "managers/io_struct.py", "GenerateReqInput"),
        (CHAT, "entrypoints/openai/protocol.py", "ChatCompletionRequest"),
        (COMPLETIONS, "entrypoints/openai/protocol.py", "CompletionRequest"),
        (RESPONSES, "entrypoints/openai/protocol.py", "ResponsesRequest"),
        ("/tokenize", "entrypoints/openai/protocol.py", "TokenizeRequest"),
        ("/detokenize", "entrypoints/openai/protocol.py", "DetokenizeRequest"),
        (MESSAGES, "entrypoints/anthropic/protocol.py", "AnthropicMessagesRequest"),
        (
            f"{MESSAGES}/count_tokens",
            "entrypoints/anthropic/protocol.py",
            "AnthropicCountTokensRequest",
        ),
    ],
)
def test_every_field_in_the_engines_source_is_classified(path, file, name):
    assert (fields := fields_of(file, name))
    assert fields - SERVED[path].rules.keys() == set()


def test_every_sampling_parameter_in_the_engines_source_is_classified(gate):
    fields = fields_of("sampling/sampling_params.py", "SamplingParams")
    assert "temperature" in fields
    for name in fields:
        reply = gate.ask({"text": "a", "sampling_params": {name: 1}}, path=GENERATE)
        assert b"does not know it" not in reply.body


@pytest.mark.parametrize("path", BODIES)
def test_each_route_that_runs_the_model_is_salted_for_its_caller(gate, path):
    assert gate.salt(BODIES[path], path=path).boundary_digest == gate.digest("acme")
    assert gate.salt(BODIES[path], path=path, key=ZEPHYR).boundary_digest == gate.digest("zephyr")


def test_a_large_body_is_screened_by_the_same_engines_rules(gate):
    body = {"text": "a" * INLINE_BYTES}
    assert refused(gate, GENERATE, body | {"rid": "mine"}).startswith("rid is refused")
    assert gate.salt(body, path=GENERATE).boundary_digest == gate.digest("acme")


@pytest.mark.parametrize(
    ("route", "reason"),
    [
        ("GET /flush_cache", "every tenant"),
        ("POST /dumper/configure", "every tenant"),
        ("POST /open_session", "no owner"),
        ("POST /update_weights_from_disk", "measured"),
        ("GET /get_server_info", "admin port"),
        ("POST /v1/embeddings", "no salt"),
        ("POST /api/chat", "does not screen"),
        ("POST /invocations", "does not screen"),
        ("GET /v1/models/smol", "listed at /v1/models"),
    ],
)
def test_every_other_route_is_refused_with_the_reason(gate, route, reason):
    assert_refused(gate, route, reason)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"rid": "mine"}, "shares ids"),
        ({"session_id": "mine"}, "shares ids"),
        ({"session_params": {"id": "theirs"}}, "no owner"),
        ({"extra_key": "mine"}, "how state is cached"),
        ({"bootstrap_room": 1}, "another rank or server"),
        ({"routed_dp_rank": 0}, "another rank or server"),
        ({"priority": 1}, "pre-empt"),
        ({"cache_salt": ["one", "each"]}, "cache_salt"),
        # It is vLLM's, and SGLang would ignore it.
        ({"structured_outputs": {"regex": "a"}}, "does not know it"),
    ],
)
def test_what_the_salt_does_not_cover_is_refused_with_the_reason(gate, path, extra, reason):
    assert reason in refused(gate, path, extra)


@pytest.mark.parametrize(
    "extra",
    [
        {"stop_regex": "(a+)+b"},
        {"custom_params": {"a": 1}},
        {"custom_logit_processor": "{}"},
        {"beam_width": 2},
        {"is_normalized": True},
        {"return_hidden_states": True},
        {"n": SEQUENCES + 1},
        {"lora_path": "legal"},
    ],
)
def test_what_reaches_into_the_scheduler_is_refused_wherever_it_is_put(gate, extra):
    [name] = extra
    for path in (CHAT, COMPLETIONS):
        assert refused(gate, path, extra).startswith(f"{name} is refused")
    single, batch = {"sampling_params": extra}, {"text": ["a", "b"], "sampling_params": [{}, extra]}
    assert refused(gate, GENERATE, single).startswith(f"sampling_params.{name} is refused")
    assert refused(gate, GENERATE, batch).startswith(f"sampling_params[1].{name} is refused")


@pytest.mark.parametrize(
    "name",
    ["custom_logit_processor", "return_hidden_states", "lora_id", "bidir_prefix_len", "kv_hints"],
)
def test_generate_refuses_the_engines_inner_fields(gate, name):
    assert refused(gate, GENERATE, {name: 1}).startswith(f"{name} is refused")


@pytest.mark.parametrize("extra", [{"image_data": IMAGE}, {"input_embeds": [[0.5]]}])
def test_generate_takes_no_media(gate, extra):
    assert "send media in a chat" in refused(gate, GENERATE, extra)


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        (CHAT, {"messages": saying({"image_url": {"url": "/etc/hosts"}})}),
        (RESPONSES, {"input": saying({"type": "input_image", "image_url": "file:///etc/hosts"})}),
        (MESSAGES, {"messages": saying({"type": "image", "source": {"url": "https://a.test/b"}})}),
    ],
)
def test_media_must_be_inline_or_on_an_allowed_host(gate, path, extra):
    assert "send media inline" in refused(gate, path, extra)


def test_only_a_search_results_source_may_be_any_text(gate):
    image = {"type": "image", "source": "/etc/hosts"}
    assert "must be an object" in refused(gate, MESSAGES, {"messages": saying(image)})


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (GENERATE, "top_logprobs_num"),
        (CHAT, "top_logprobs"),
        (COMPLETIONS, "logprobs"),
        (RESPONSES, "top_logprobs"),
    ],
)
def test_logprobs_have_a_cap(gate, path, name):
    assert f"{LOGPROBS} at most" in refused(gate, path, {name: LOGPROBS + 1})
    assert f"{LOGPROBS} at most" in refused(gate, path, {name: str(LOGPROBS + 1)})
    assert gate.ask(BODIES[path] | {name: LOGPROBS}, path=path).status == 200


TOO_MANY = [0] * (LOGPROBS + 1)
HALF = SEQUENCES // 2


@pytest.mark.parametrize(
    ("path", "extra", "start"),
    [
        (GENERATE, {"text": None}, "text or input_ids must be given"),
        (GENERATE, {"input_ids": [1]}, "text or input_ids must be given"),
        (GENERATE, {"text": []}, "text must be"),
        (GENERATE, {"text": None, "input_ids": [[1.5]]}, "input_ids must be"),
        (GENERATE, {"sampling_params": "hot"}, "sampling_params must be an object"),
        (GENERATE, {"sampling_params": []}, "sampling_params can be a list only in a batch"),
        (GENERATE, {"lora_path": ["legal"]}, "lora_path can be a list only in a batch"),
        (GENERATE, {"text": ["a", "b"], "return_logprob": [True]}, "return_logprob can be"),
        (GENERATE, {"token_ids_logprob": TOO_MANY}, "token_ids_logprob is refused"),
        (GENERATE, {"token_ids_logprob": [[0], TOO_MANY]}, "token_ids_logprob is refused"),
        (GENERATE, {"text": ["a"] * (SEQUENCES + 1)}, "n times"),
        (GENERATE, {"text": ["a"] * 3, "sampling_params": {"n": HALF}}, "n times"),
        (GENERATE, {"text": ["a"] * 3, "sampling_params": [{"n": HALF}] * 3}, "n times"),
        (COMPLETIONS, {"prompt": ["a"] * 3, "n": HALF}, "n times"),
    ],
)
def test_a_request_of_the_wrong_shape_or_size_is_a_400_that_says_so(gate, path, extra, start):
    assert refused(gate, path, extra).startswith(start)


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        (CHAT, {"regex": "a+", "separate_reasoning": False, "no_stop_trim": True}),
        (COMPLETIONS, {"json_schema": "{}", "return_hidden_states": False}),
        (GENERATE, {"sampling_params": {"ebnf": "root ::= 'a'", "n": 2}, "lora_path": "legal"}),
        (GENERATE, {"text": ["a", "b"], "sampling_params": [{"n": HALF}] * 2}),
        (GENERATE, {"text": None, "input_ids": [1] * (SEQUENCES + 1), "stream": True}),
        (GENERATE, {"text": ["a"] * 200, "token_ids_logprob": [[1]] * 200}),
    ],
)
def test_the_engines_harmless_fields_pass_whole(gate, path, extra):
    assert gate.ask(BODIES[path] | extra, path=path).status == 200
    assert gate.engine.received[0].body.keys() == {*BODIES[path], *extra, "cache_salt"}
    assert gate.engine.received[0].body.items() >= extra.items()


@pytest.mark.parametrize(("field", "head"), [("text", "a" * 256), ("input_ids", [1] * 64)])
def test_the_opening_of_a_generation_is_the_head_of_its_first_prompt(field, head):
    def opening(prompt):
        return screen(SERVED[GENERATE], dumps({field: prompt})).opening

    assert opening(head) == opening(head * 2) == opening([head, head[1:]]) != opening(head[1:])
