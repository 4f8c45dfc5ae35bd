import contextlib
import http.client
import json
import time

import openai
import pytest

from kvseal.gate.limits import ERROR_BYTES
from kvseal.gate.redaction import EventRedactor, Redactor
from tests.gate.rig import ACME, CHAT, COMPLETIONS, HELLO, started
from tests.gate.stand_in import ANSWER
from tests.support.processes import eventually

pytestmark = pytest.mark.engine


def outcome(gate):
    request_id = gate.engine.received[-1].headers["X-Request-Id"]
    [line] = eventually(lambda: gate.access_lines(request_id))
    return line["status"], line["outcome"]


@pytest.mark.parametrize(("path", "body"), [(CHAT, HELLO), (COMPLETIONS, {"prompt": "héllo 😀"})])
def test_a_request_gains_only_a_salt_and_its_reply_is_unchanged(gate, path, body):
    reply = gate.ask(body, path=path)
    [received] = gate.engine.received
    assert (reply.status, json.loads(reply.body)) == (200, ANSWER)
    assert received.path == path
    assert received.body == body | {"cache_salt": received.body["cache_salt"]}


def test_the_openai_client_reads_replies_and_refusals(gate):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{gate.port}/v1", api_key=ACME) as client:
        assert client.chat.completions.create(**HELLO).choices[0].message.content == "hi"
        with pytest.raises(openai.AuthenticationError) as refused:
            client.with_options(api_key="wrong").chat.completions.create(**HELLO)
    assert refused.value.code == "invalid_api_key"


def test_an_event_arrives_before_the_engine_sends_the_next(gate):
    release = gate.engine.hold_streams()
    with contextlib.closing(gate.send()) as connection:
        response = connection.getresponse()
        assert response.headers["Content-Type"] == "text/event-stream"
        assert response.read(13) == b"data: first\n\n"
        release.set()
        assert response.read() == b"data: [DONE]\n\n"
    assert outcome(gate) == (200, "relayed")


def test_no_stream_waits_for_another_to_end(gate):
    release = gate.engine.hold_streams()
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(contextlib.closing(gate.send())) for _ in range(120)]
        responses = [connection.getresponse() for connection in connections]
        release.set()
        assert all(response.read().endswith(b"[DONE]\n\n") for response in responses)


def test_no_header_or_query_of_the_clients_reaches_the_engine(gate):
    names = ["X-Api-Key", "Cookie", "X-Request-Id", "X-Data-Parallel-Rank", "X-Kvseal-Session"]
    gate.ask(path=f"{CHAT}?key=its-own", headers=[(name, "its-own") for name in names])
    [received] = gate.engine.received
    sent = f"{received.path} {received.headers} {received.raw}"
    assert (ACME in sent, "its-own" in sent) == (False, False)


def test_the_engines_headers_and_redirects_stop_at_the_gate(gate):
    gate.engine.answer = lambda exchange: exchange.reply(307, b"", Location="/invocations")
    assert "Location" not in gate.ask().headers
    assert len(gate.engine.received) == 1


@pytest.mark.parametrize("streaming", [False, True])
def test_a_disconnect_aborts_the_request_while_the_engine_is_silent(gate, streaming):
    def answer(exchange):
        if streaming:
            exchange.begin_stream()
            exchange.chunk(b"data: first\n\n")
        exchange.wait_for_hangup()

    gate.engine.answer = answer
    with contextlib.closing(gate.send()) as connection:
        eventually(lambda: gate.engine.received)
        if streaming:
            connection.getresponse().read(13)
        assert not gate.engine.hung_up.is_set()
    assert gate.engine.hung_up.wait(20)
    assert outcome(gate) == (200 if streaming else 499, "aborted")


def test_a_stream_that_the_engine_breaks_off_does_not_look_whole(gate):
    def answer(exchange):
        exchange.begin_stream()
        exchange.chunk(b"data: first\n\n")

    gate.engine.answer = answer
    with pytest.raises(http.client.IncompleteRead):
        gate.ask()
    assert outcome(gate) == (200, "engine_failed")


def test_an_engine_that_hangs_up_is_a_502_and_is_not_asked_again(gate):
    gate.ask()  # so that the next request finds a connection open
    gate.engine.reset()
    gate.engine.answer = lambda exchange: None
    reply = gate.ask()
    assert (reply.status, reply.error["code"]) == (502, "engine_failed")
    assert len(gate.engine.received) == 1


def test_a_connection_to_the_engine_is_used_again_but_not_after_an_error():
    with started(limits={"engine.IDLE_SECONDS": 600}) as gate:
        for status in (200, 400, 500):
            gate.engine.reset()
            gate.engine.answer = lambda exchange, status=status: exchange.reply(status, b"{}")
            assert {gate.ask().status for _ in range(8)} == {status}
            connections = {received.connection for received in gate.engine.received}
            assert (len(connections) < 8) == (status == 200)


def test_a_connection_that_the_engine_may_be_closing_is_not_used():
    with started(limits={"server.WATCH_SECONDS": 600}) as gate:  # a probe would keep it in use
        gate.ask()
        time.sleep(2.5)  # half of what vLLM allows
        gate.ask()
    first, second = gate.engine.received
    assert first.connection is not second.connection


@pytest.mark.parametrize("excess", [0, 1])
def test_an_error_too_large_to_search_keeps_only_its_status(gate, excess):
    error = b"{}".ljust(ERROR_BYTES + excess)
    gate.engine.answer = lambda exchange: exchange.reply(404, error)
    assert (gate.ask().body == error) == (not excess)
    assert outcome(gate) == (404, "error_too_large" if excess else "relayed")


@pytest.mark.parametrize("quoted", [slice(None), slice(40), slice(-23, None)])
def test_an_error_that_quotes_the_salt_or_a_piece_of_it_loses_the_quote(gate, quoted):
    def answer(exchange):
        message = f"bad input: '{exchange.received.body['cache_salt'][quoted]}'"
        exchange.reply(400, json.dumps({"error": {"message": message}}).encode())

    gate.engine.answer = answer
    reply = gate.ask()
    assert (reply.status, reply.error["message"]) == (400, "bad input: '[redacted]'")


def test_a_salt_in_a_stream_is_removed(gate):
    def answer(exchange):
        exchange.begin_stream()
        exchange.chunk(f"data: {exchange.received.body['cache_salt']}\n\n".encode())
        exchange.chunk(b"")

    gate.engine.answer = answer
    assert gate.ask().body == b"data: [redacted]\n\n"


@pytest.mark.parametrize("shape", ['{"error": "%s"}', '{"type":"error","error":"%s"}'])
def test_an_error_in_a_stream_loses_a_piece_of_the_salt_and_other_events_keep_their_ids(
    gate, shape
):
    ordinary = 'data: {"id":"0123456789abcdef0123","error":null}\n\n'

    def answer(exchange):
        exchange.begin_stream()
        exchange.chunk(
            f"{ordinary}data: {shape % exchange.received.body['cache_salt'][:40]}\n\n".encode()
        )
        exchange.chunk(b"")

    gate.engine.answer = answer
    assert gate.ask().body.decode() == f"{ordinary}data: {shape % '[redacted]'}\n\n"


def test_events_come_out_whole_and_without_the_salt_wherever_chunks_divide_them():
    salt = "01" + "9f3c" * 28
    stream = f"data: a\n\nevent: b\ndata: {salt}\n\ndata: c\n\n".encode()
    for size in range(1, len(stream)):
        redactor = EventRedactor(salt)
        fed = [redactor.feed(stream[at : at + size]) for at in range(0, len(stream), size)]
        assert all(part.endswith(b"\n\n") for part in fed if part)
        assert b"".join(fed) == stream.replace(salt.encode(), b"[redacted]")


def test_a_salt_is_removed_wherever_chunks_divide_it_and_other_hex_is_kept():
    salt = "01" + "9f3c" * 28
    stream = f"abc{salt}, {salt[:-1]}".encode()
    for size in range(1, len(stream)):
        redactor = Redactor(salt)
        fed = b"".join(redactor.feed(stream[at : at + size]) for at in range(0, len(stream), size))
        assert fed + redactor.flush() == f"abc[redacted], {salt[:-1]}".encode()
