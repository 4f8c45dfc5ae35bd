import json
import signal
import time
from datetime import datetime

import pytest

from kvseal.core.boundary import tenant_label
from tests.gate.rig import ACME, CHAT, HELLO, started
from tests.gate.stand_in import USED
from tests.gate.streaming import RESUMABLE, after, read_events
from tests.support.processes import eventually

pytestmark = pytest.mark.engine

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = f"00-{TRACE}-00f067aa0ba902b7-01"


def line_of(gate, reply):
    [line] = eventually(lambda: gate.access_lines(reply.headers["X-Request-Id"]))
    return line


def test_a_request_has_one_line_of_pure_json_with_what_the_engine_says_that_it_used(gate):
    before = time.time()
    gate.engine.usage = USED | {"first_token_at": before + 1000}
    line = line_of(gate, gate.ask())
    began = datetime.fromisoformat(line.pop("time")).timestamp()
    assert before - 0.001 <= began <= time.time()
    assert line.pop("firstTokenSeconds") == pytest.approx(before + 1000 - began, abs=0.002)
    assert line == {
        "requestId": gate.engine.received[0].headers["X-Request-Id"],
        "engineRequestId": gate.engine.received[0].headers["X-Request-Id"],
        "traceId": None,
        "route": CHAT,
        "status": 200,
        "outcome": "relayed",
        "field": None,
        "droppedFields": 0,
        "tenantLabel": tenant_label(gate.ring, "acme"),
        "boundaryDigest": gate.digest("acme"),
        "model": "smol",
        "promptTokens": 100,
        "cachedTokens": 64,
        "completionTokens": 7,
        "seconds": line["seconds"],
    }


def test_tokens_that_the_engine_cannot_tell_are_null_and_not_zero(gate):
    assert line_of(gate, gate.ask())["promptTokens"] is None
    gate.engine.usage = {"another": "form"}
    assert line_of(gate, gate.ask())["promptTokens"] is None


def test_a_question_that_fails_loses_no_count_while_the_engine_lives(gate):
    gate.engine.usage, gate.engine.drops_usage_questions = USED, True
    reply = gate.ask()
    eventually(lambda: gate.engine.usage_questions > 4)
    gate.engine.drops_usage_questions = False
    assert line_of(gate, reply)["promptTokens"] == 100


def test_an_aborted_requests_line_waits_until_the_engine_has_stopped_working_on_it(gate):
    gate.engine.answer = lambda exchange: exchange.wait_for_hangup()
    gate.engine.usage = USED | {"final": False}
    connection = gate.send(headers=[("X-Request-Id", "left-early")])
    eventually(lambda: gate.engine.received)
    connection.close()
    eventually(lambda: gate.engine.usage_questions > 1)
    gate.engine.usage = USED | {"completion_tokens": 9}
    [line] = eventually(lambda: gate.access_lines("left-early"))
    assert (line["status"], line["outcome"], line["completionTokens"]) == (499, "aborted", 9)


def test_a_request_that_the_engine_never_lets_go_is_logged_with_its_counts_so_far():
    with started(limits={"usage.log.PATIENCE_SECONDS": 0}) as gate:
        gate.engine.usage = USED | {"final": False}
        assert line_of(gate, gate.ask())["completionTokens"] == 7


def test_a_resumed_streams_tokens_are_counted_once_and_to_its_end(gate):
    gate.engine.usage, release = USED, gate.engine.hold_streams()
    [first] = read_events(gate.send(headers=[*RESUMABLE, ("X-Request-Id", "begun")]), 1)
    eventually(lambda: gate.metric("kvseal_gate_requests_in_flight") == 0)
    gate.engine.stream(b"data: other\n\n")
    line_of(gate, gate.ask())  # had the first line been due, it would be there by now
    gate.engine.usage = USED | {"completion_tokens": 50}
    release.set()
    read_events(gate.send(headers=[*after(first), ("X-Request-Id", "resumed")]))
    [begun], [resumed] = (
        eventually(lambda i=i: gate.access_lines(i)) for i in ('"begun"', '"resumed"')
    )
    assert (begun["completionTokens"], resumed["completionTokens"]) == (50, None)


@pytest.mark.parametrize("drain_timeout", ["0", "300"])
def test_a_gate_that_stops_writes_its_last_lines_first(drain_timeout):
    late = {"usage.log.PAUSE_SECONDS": 0.5}
    with started("--drain-timeout", drain_timeout, limits=late) as gate:
        gate.engine.usage = USED
        reply = gate.ask()
        gate.process.send_signal(signal.SIGTERM)
        assert gate.process.wait(60) == 0
        [line] = gate.access_lines(reply.headers["X-Request-Id"])
        assert line["completionTokens"] == 7


def test_a_refusal_has_a_line_that_says_why_and_names_the_field(gate):
    line = line_of(gate, gate.ask(key="wrong"))
    assert (line["status"], line["outcome"], line["tenantLabel"]) == (401, "invalid_api_key", None)
    line = line_of(gate, gate.ask(HELLO | {"cache_salt": ""}))
    assert (line["status"], line["field"], line["engineRequestId"]) == (400, "cache_salt", None)


def test_a_gateways_request_id_is_kept_and_logged_and_never_reaches_the_engine(gate):
    given = "0af76519-16cd-43dd-8448-eb211c80319c"
    reply = gate.ask(headers=[("X-Request-Id", given)])
    line = line_of(gate, reply)
    assert reply.headers["X-Request-Id"] == line["requestId"] == given
    assert gate.engine.received[0].headers["X-Request-Id"] == line["engineRequestId"] != given


@pytest.mark.parametrize("given", [[""], ["two words"], ['"quoted"'], ["x" * 129], ["one", "two"]])
def test_a_request_id_of_another_form_is_replaced(gate, given):
    line = line_of(gate, gate.ask(headers=[("X-Request-Id", one) for one in given]))
    assert line["requestId"] == line["engineRequestId"]


def test_a_traceparent_reaches_the_engine_and_its_trace_is_logged(gate):
    reply = gate.ask(headers=[("traceparent", TRACEPARENT), ("tracestate", "any=text")])
    sent = gate.engine.received[0].headers
    assert (sent["traceparent"], sent["tracestate"]) == (TRACEPARENT, None)
    assert line_of(gate, reply)["traceId"] == TRACE


@pytest.mark.parametrize(
    "given",
    [
        TRACEPARENT.upper(),
        f"{TRACEPARENT}-more",
        f"ff{TRACEPARENT[2:]}",
        TRACEPARENT.replace(TRACE, "0" * 32),
        f"00-{TRACE}-{'0' * 16}-01",
    ],
)
def test_a_malformed_traceparent_is_left_out_and_the_request_is_served(gate, given):
    reply = gate.ask(headers=[("traceparent", given)])
    assert (reply.status, gate.engine.received[0].headers["traceparent"]) == (200, None)


def test_nothing_else_that_a_client_wrote_reaches_the_log_or_the_metrics(gate):
    secret = "swordfish"
    gate.ask({"messages": [{"role": "user", "content": secret}], "cache_salt": secret})
    gate.ask(headers=[("traceparent", secret), ("X-Kvseal-Session", secret)])
    gate.ask(HELLO | {secret: 1})
    gate.ask(HELLO | {"chat_template_kwargs": {secret: 1}})
    gate.ask(HELLO | {"model": secret})
    gate.ask(path=f"/{secret}?{secret}")
    gate.ask(key=secret)
    # aiohttp's parser refuses these two itself, and its errors quote them.
    assert gate.ask(key=f"{secret}\0").status == 400
    chunked = [("Transfer-Encoding", "chunked")]
    assert gate.ask(f"{secret}\r\n".encode(), headers=chunked).status == 400
    line_of(gate, gate.ask())
    pages = [gate.admin(page).body.decode() for page in ("/metrics", "/usage")]
    recorded = json.dumps([gate.log_text(), *pages])
    signed = gate.engine.received[-1].body["cache_salt"]
    assert not [text for text in (secret, ACME, "acme", signed) if text in recorded]
