"""The official clients, through `kvseal serve`. Each engine subclasses them, and gives `served`."""

import http.client
import json
import re
from typing import Literal

import httpx2
import openai
import pydantic
import pytest

from tests.gate.corpus import CORPUS
from tests.gate.engines import BLOCK, MODEL, secret
from tests.gate.family import LOOPBACK, family, is_running, listening_addresses
from tests.gate.rig import COMPLETIONS, MESSAGES, RESPONSES
from tests.gate.streaming import RESUMABLE, after, read_events
from tests.support.processes import eventually

# Or the tiny model talks on after its call. Token 1 is its end of text.
END_AT_ONCE = {"1": 100}
AUTO = {"type": "auto"}
COLOURS = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}


def said(text):
    return [{"role": "user", "content": text}]


def opened_by(text):
    return [{"role": "system", "content": text}, *said("Hi")]


def chat(clients, text, **more):
    reply = clients.openai.chat.completions.create(
        model=MODEL, messages=opened_by(text), max_tokens=1, **more
    )
    return reply.usage.prompt_tokens_details.cached_tokens


def completion(clients, text):
    reply = clients.openai.completions.create(model=MODEL, prompt=text, max_tokens=1)
    return reply.usage.prompt_tokens_details.cached_tokens


def response(clients, text):
    ask = {"model": MODEL, "input": opened_by(text), "max_output_tokens": 1}
    reply = clients.openai.responses.create(**ask)
    return reply.usage.input_tokens_details.cached_tokens


def message(clients, text):
    ask = {"model": MODEL, "system": text, "messages": said("Hi"), "max_tokens": 1}
    reply = clients.anthropic.messages.create(**ask)
    return reply.usage.cache_read_input_tokens or 0


APIS = pytest.mark.parametrize("cached", [chat, completion, response, message])
LONG = {"prompt": "Once upon a time", "stream": True, "ignore_eos": True, "temperature": 0}


def engine_client(served):
    transport = httpx2.HTTPTransport(uds=str(served.engine_socket()))
    return httpx2.Client(base_url="http://engine", transport=transport, timeout=120)


def sigterm_lets_a_stream_finish_and_leaves_nothing_behind(served):
    """For each engine's last test, since it stops the engine."""
    processes, a = family(served.process.pid), served.clients("tenant-a")
    with served.slowly():
        stream = a.openai.completions.create(model=MODEL, prompt="Once", max_tokens=99, stream=True)
        next(stream)
        served.process.terminate()
        eventually(lambda: served.admin("/readyz").status == 503)
    assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
    assert served.process.wait(120) == 0
    assert len(processes) > 1
    eventually(lambda: not any(map(is_running, processes)))
    assert not list(served.temporary.glob("kvseal-*"))


class OfficialClients:
    @pytest.fixture
    def a(self, served):
        return served.clients("tenant-a")

    @pytest.fixture
    def b(self, served):
        return served.clients("tenant-b")

    @APIS
    def test_a_tenant_gets_its_own_hit_and_never_anothers(self, served, a, b, cached):
        text = secret()
        assert [cached(clients, text) for clients in (a, b, a)] == [0, 0, BLOCK]

    def test_a_stored_response_belongs_to_its_boundary(self, a, b):
        ask = {"model": MODEL, "max_output_tokens": 4}
        first = a.openai.responses.create(input=secret(), **ask)
        *_, last = a.openai.responses.create(
            input="more", previous_response_id=first.id, stream=True, **ask
        )
        assert last.response.usage.input_tokens > first.usage.total_tokens
        assert a.openai.responses.retrieve(last.response.id).output == last.response.output
        with pytest.raises(openai.NotFoundError):
            b.openai.responses.retrieve(first.id)
        with pytest.raises(openai.NotFoundError):
            b.openai.responses.create(input="more", previous_response_id=first.id, **ask)
        a.openai.responses.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            a.openai.responses.retrieve(first.id)

    def test_each_client_streams_what_it_would_have_been_sent_whole(self, a):
        ask = {"model": MODEL, "messages": said("Say hello."), "max_tokens": 4}
        whole = a.openai.chat.completions.create(**ask, temperature=0).choices[0].message.content
        chunks = a.openai.chat.completions.create(**ask, temperature=0, stream=True)
        assert whole
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        with a.anthropic.messages.stream(**ask, extra_body={"temperature": 0}) as stream:
            assert stream.get_final_text() == whole
        with a.openai.responses.stream(
            model=MODEL, input="Say hello.", max_output_tokens=4, temperature=0
        ) as stream:
            assert "".join(one.delta for one in stream if one.type.endswith("text.delta")) == whole

    def test_structured_output_is_parsed(self, a):
        class Choice(pydantic.BaseModel):
            colour: Literal["red", "blue"]

        reply = a.openai.chat.completions.parse(
            model=MODEL, messages=said("Pick a colour."), response_format=Choice, temperature=0
        )
        assert isinstance(reply.choices[0].message.parsed, Choice)

    def test_openais_client_calls_a_tool_and_sends_back_its_result(self, a):
        function = {"name": "paint", "parameters": COLOURS, "strict": True}
        tool = {"type": "function", "function": function}
        ask, messages = {"model": MODEL, "tools": [tool], "temperature": 0}, said("Paint it.")
        forced = {"type": "function", "function": {"name": "paint"}}
        reply = a.openai.chat.completions.create(
            **ask, messages=messages, tool_choice=forced, logit_bias=END_AT_ONCE
        )
        [call] = reply.choices[0].message.tool_calls
        assert json.loads(call.function.arguments)["colour"] in ("red", "blue")
        messages += [
            reply.choices[0].message,
            {"role": "tool", "tool_call_id": call.id, "content": "ok"},
        ]
        assert a.openai.chat.completions.create(**ask, messages=messages, max_tokens=1).choices

    def test_anthropics_client_calls_a_tool_and_sends_back_its_result(self, a):
        ask = {
            "model": MODEL,
            "tools": [{"name": "paint", "input_schema": COLOURS, "strict": True}],
        }
        ask |= {"extra_body": {"temperature": 0}}
        messages, forced = said("Paint it."), {"type": "tool", "name": "paint"}
        reply = a.anthropic.messages.create(
            **ask, messages=messages, tool_choice=forced, max_tokens=128
        )
        [call] = [block for block in reply.content if block.type == "tool_use"]
        assert call.input["colour"] in ("red", "blue")
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "ok"}
        messages += [{"role": "assistant", "content": reply.content}, *said([result])]
        assert a.anthropic.messages.create(
            **ask, messages=messages, max_tokens=1
        ).usage.output_tokens

    def test_real_clients_get_the_stock_engines_status_unless_a_promise_forbids(self, served):
        engine = "sglang" if "--engine=sglang" in served.process.args else "vllm"
        differing = {}
        for case in (case for case in CORPUS if engine in case.engines):
            connection = http.client.HTTPConnection(served.host, served.port, timeout=120)
            status, text = case.ask(connection, served.key("tenant-a"))
            if status != (400 if case.refused_for else case.stock):
                differing[case.client] = status, text
        assert not differing
        assert "gate.passFields" not in served.log_text()  # it has a rule for the engine's fields

    def test_anthropics_client_is_answered_without_the_server_tool_that_it_offers(self, a):
        search = {"type": "web_search_20250305", "name": "web_search"}
        reply = a.anthropic.messages.create(
            model=MODEL, messages=said("Hi"), max_tokens=1, tools=[search], tool_choice=AUTO
        )
        assert reply.usage.output_tokens == 1

    def test_each_client_raises_its_own_error_for_a_wrong_key(self, a):
        import anthropic  # slow, so only the worker that needs it pays

        with pytest.raises(openai.AuthenticationError):
            a.openai.with_options(api_key="wrong").models.list()
        with pytest.raises(anthropic.AuthenticationError) as refused:
            a.anthropic.with_options(api_key="wrong").models.list()
        assert refused.value.body["error"]["type"] == "authentication_error"

    def test_the_stateless_routes_answer_without_touching_the_cache(self, served, a):
        text, key = secret(), served.key("tenant-a")
        assert a.openai.models.list().data[0].id == MODEL
        tokens = json.loads(served.ask({"prompt": text}, path="/tokenize", key=key).body)["tokens"]
        back = json.loads(served.ask({"tokens": tokens}, path="/detokenize", key=key).body)
        counted = a.anthropic.messages.count_tokens(model=MODEL, system=text, messages=said("Hi"))
        assert back.get("prompt", back.get("text")) == text
        assert counted.input_tokens > len(tokens) > BLOCK
        assert (completion(a, text), message(a, text)) == (0, 0)

    def test_the_engine_is_reached_only_through_the_gate(self, served):
        assert served.engine_socket().parent.stat().st_mode & 0o077 == 0
        with engine_client(served) as engine:
            assert engine.post(COMPLETIONS, json={"prompt": "unsalted"}).status_code == 400
        addresses = listening_addresses(served.process.pid)
        assert addresses
        assert addresses <= LOOPBACK

    @pytest.mark.parametrize(
        ("path", "body"),
        [
            (
                COMPLETIONS,
                {"prompt": "hi", "max_tokens": 1, "echo": True, "return_token_ids": True},
            ),
            (COMPLETIONS, {"prompt": "hi", "max_tokens": "many"}),
            (RESPONSES, {"input": "hi", "max_output_tokens": 1, "stream": True}),
            (MESSAGES, {"messages": said("hi")}),
            ("/tokenize", {}),
        ],
    )
    def test_no_salt_comes_back_in_a_reply_or_in_an_error_that_quotes_the_request(
        self, served, path, body
    ):
        reply = served.ask(body, path=path, key=served.key("tenant-a"))
        [line] = eventually(lambda: served.access_lines(reply.headers["X-Request-Id"]))
        assert line["outcome"] == "relayed"
        assert not re.search(
            f"{line['tenantLabel']}|{line['boundaryDigest'][:16]}", reply.body.decode()
        )

    def test_the_log_has_a_streams_cached_tokens_and_no_content(self, served, a):
        chat(a, text := secret())
        stream = a.openai.chat.completions.create(
            model=MODEL, messages=opened_by(text), max_tokens=1, stream=True
        )
        assert all(chunk.choices and not chunk.usage for chunk in stream)
        [line] = eventually(lambda: served.access_lines(stream.response.headers["X-Request-Id"]))
        assert line["cachedTokens"] == BLOCK
        assert not [
            word for word in (text[:40], served.key("tenant-a")) if word in served.log_text()
        ]

    def test_a_real_stream_is_resumed_with_no_token_lost_or_repeated(self, served):
        def send(headers):
            body = LONG | {"max_tokens": 12}
            return served.send(body, path=COMPLETIONS, key=served.key("tenant-a"), headers=headers)

        def text(events):
            assert events[-1].data == "[DONE]"
            return "".join(json.loads(event.data)["choices"][0]["text"] for event in events[:-1])

        with served.slowly():
            seen = read_events(send(RESUMABLE), 1)
        seen += read_events(send(after(seen[-1])))
        assert text(seen) == text(read_events(send([])))
