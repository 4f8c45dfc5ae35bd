"""What a live vLLM logs of a request, in its API process and in its core."""

import pytest

from kvseal.engines.launch.logs import WITHHELD
from tests.support.processes import eventually

CALL = {"id": "1", "type": "function", "function": {"name": "Zq_tool", "arguments": "{"}}
HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [CALL]}]
# Each is a route, a body, and what a stock engine logs of it.
REQUESTS = {
    "the API process": ("/v1/chat/completions", {"messages": HISTORY}, "Zq_tool"),
    "the core": (
        "/v1/completions",
        {"prompt": "Hi", "structured_outputs": {"choice": ["a"]}, "allowed_token_ids": [300]},
        "grammar rejected tokens [",
    ),
}


def logged(engine, path, body, awaited, **more):
    before = engine.log.stat().st_size
    engine.request(path, {**body, "max_tokens": 1, "temperature": 0, **more})

    def new_lines():
        text = engine.log.read_bytes()[before:].decode()
        return awaited in text and text

    return eventually(new_lines)


@pytest.mark.parametrize("process", REQUESTS)
def test_a_stock_vllm_logs_a_tools_name_and_an_answers_tokens(stock, process):
    path, body, quoted = REQUESTS[process]
    assert WITHHELD not in logged(stock, path, body, quoted)


@pytest.mark.parametrize(
    ("process", "place"),
    [("the API process", "vllm.renderers"), ("the core", "vllm.v1.core.sched.scheduler")],
)
def test_vllms_log_gives_the_place_of_a_complaint_and_nothing_of_the_request(
    engine, salt, process, place
):
    path, body, quoted = REQUESTS[process]
    lines = logged(engine, path, body, f" at {place}", cache_salt=salt)
    assert WITHHELD in lines
    assert quoted not in lines
