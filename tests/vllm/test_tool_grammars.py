"""Tools need a tool parser, which the shared engines lack. So this has an engine, and a gate."""

import tempfile
from pathlib import Path

import openai
import pytest

from tests.conformance.grammars import CRASHING, TOO_COSTLY, TURNS, tools, with_pattern
from tests.gate import engines

pytestmark = [pytest.mark.engine, pytest.mark.wide, pytest.mark.xdist_group("vllm-tools")]


def chat(client, schema, **more):
    return client.chat.completions.create(
        model=engines.MODEL, messages=TURNS, max_tokens=2, **tools(schema), **more
    )


def response(client, schema, **more):
    tool = {"type": "function", "name": "f", "parameters": schema, "strict": True}
    return client.responses.create(
        model=engines.MODEL,
        input="hi",
        max_output_tokens=16,
        tools=[tool],
        tool_choice="required",
        **more,
    )


@pytest.fixture(scope="module")
def client():
    """Not in tmp_path: a socket's path must be short."""
    with tempfile.TemporaryDirectory() as home, engines.serving(Path(home)) as served:
        yield served.clients("tenant-a").openai


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [chat, response])
def test_a_tool_that_would_crash_the_engine_gets_400_through_the_gate(client, ask, stream):
    with pytest.raises(openai.BadRequestError, match=TOO_COSTLY):
        ask(client, CRASHING, stream=stream)
    assert ask(client, with_pattern("a")).usage
