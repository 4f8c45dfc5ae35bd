"""The gate's counts beside a real engine's own. Each engine's tests take this class."""

import json
import re

import pytest

from tests.gate.engines import BLOCK, MODEL, secret
from tests.gate.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES, finish
from tests.support.processes import eventually

COUNTS = ("promptTokens", "cachedTokens", "completionTokens")


def body_for(path, text, tokens):
    said = [{"role": "user", "content": text}]
    return {"model": MODEL} | {
        COMPLETIONS: {"prompt": text, "max_tokens": tokens},
        CHAT: {"messages": said, "max_tokens": tokens},
        MESSAGES: {"messages": said, "max_tokens": tokens},
        RESPONSES: {"input": text, "max_output_tokens": tokens},
    }[path]


def send(served, path, body, id_):
    return served.send(body, path=path, key=served.key("tenant-a"), headers=[("X-Request-Id", id_)])


def line_of(served, id_):
    [line] = eventually(lambda: served.access_lines(f'"{id_}"'), timeout=120)
    return line


def ask(served, path, body):
    """The reply's body, and its line."""
    reply = served.ask(body, path=path, key=served.key("tenant-a"))
    assert reply.status == 200, reply.body
    return reply.body, line_of(served, reply.headers["X-Request-Id"])


def engines_own(served):
    """Its counters of prompt and generated tokens."""
    text = served.admin("/metrics").body.decode()
    pattern = r"(?m)^(?:vllm|sglang):{}_tokens_total\{{.*\}} (\S+)$"
    return [sum(map(float, re.findall(pattern.format(n), text))) for n in ("prompt", "generation")]


def assert_the_engine_counted(served, before, line):
    expected = [before[0] + line["promptTokens"], before[1] + line["completionTokens"]]
    eventually(lambda: engines_own(served) == expected)


class CountedTokens:
    @pytest.mark.parametrize("path", [COMPLETIONS, CHAT, MESSAGES, RESPONSES])
    def test_each_routes_counts_are_the_engines_own_whole_or_streamed(self, served, path):
        body = body_for(path, secret(), 3)
        for stream, cached in [(False, 0), (True, BLOCK)]:
            before = engines_own(served)
            _, line = ask(served, path, body | {"stream": stream})
            assert line["promptTokens"] > BLOCK
            assert (line["cachedTokens"], line["completionTokens"] > 0) == (cached, True)
            assert 0 < line["firstTokenSeconds"] <= line["seconds"] + 0.01
            assert_the_engine_counted(served, before, line)

    @pytest.mark.parametrize("n", [1, 3])
    def test_a_batchs_counts_are_those_of_its_replys_usage(self, served, n):
        body = body_for(COMPLETIONS, [secret(), secret()], 2) | {"n": n, "ignore_eos": True}
        reply, line = ask(served, COMPLETIONS, body)
        usage = json.loads(reply)["usage"]
        assert (line["promptTokens"], line["completionTokens"]) == (usage["prompt_tokens"], 4 * n)

    @pytest.mark.parametrize("stream", [False, True])
    def test_an_aborted_requests_counts_are_the_engines_own(self, served, stream):
        body = body_for(COMPLETIONS, secret(), 900) | {"stream": stream, "ignore_eos": True}
        before, id_ = engines_own(served), f"aborted-{stream}"
        with served.slowly():
            connection = send(served, COMPLETIONS, body, id_)
            # By the end of a later request's steps, this one has had some too.
            for number in range(2):
                later = send(served, COMPLETIONS, body_for(COMPLETIONS, "a", 1), f"{id_}-{number}")
                assert finish(later).status == 200
            connection.close()
            line = line_of(served, id_)
        assert (line["outcome"], 0 < line["completionTokens"] < 900) == ("aborted", True)
        lines = [line, *(line_of(served, f"{id_}-{number}") for number in range(2))]
        assert_the_engine_counted(served, before, {n: sum(one[n] for one in lines) for n in COUNTS})

    def test_a_request_that_runs_no_model_uses_no_token(self, served):
        _, line = ask(served, "/tokenize", {"prompt": "hello"})
        assert [line[name] for name in COUNTS] == [0, 0, 0]
