import base64
import contextlib
import gzip
import json

import pytest

from kvseal.gate.limits import BODY_BYTES, BODY_DEPTH, BODY_SEPARATORS
from kvseal.gate.screening.workers import INLINE_BYTES
from tests.gate.rig import COMPLETIONS, ONE_BUCKET, finish

pytestmark = pytest.mark.engine

PROMPT = b'{"prompt": "hi"}'


def with_stop(value):
    return b'{"prompt": "hi", "stop": %s}' % value


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "line 1 column 0"),
        (PROMPT + PROMPT, "trailing characters"),
        (b"[]", "not an object"),
        (b'{"prompt": "a", "prompt": "b"}', "same key twice"),
        (b'{"prompt": "a", "\\u0070rompt": "b"}', "same key twice"),
        (with_stop(b'[{"a": 1, "a": 2}]'), "same key twice"),
        (with_stop(b"NaN"), "NaN or infinite"),
        (with_stop(b"-Infinity"), "NaN or infinite"),
        (with_stop(b"1e999"), "NaN or infinite"),
        pytest.param(with_stop(b"9" * 5000), "too many digits", id="digits"),
        (with_stop(b'"\\ud800"'), "surrogate"),
        (with_stop(b'"\\udc00"'), "surrogate"),
        (with_stop(b'"\xed\xa0\x80"'), "not UTF-8"),
        (with_stop(b'"caf\xe9"'), "not UTF-8"),
        (PROMPT.decode().encode("utf-16"), "line 1 column 1"),
        (PROMPT.decode().encode("utf-16-le"), "line 1 column 2"),
    ],
)
def test_json_that_could_be_read_in_two_ways_or_none_is_refused(gate, body, cause):
    reply = gate.ask(body, path=COMPLETIONS)
    assert (reply.status, reply.error["code"]) == (400, "invalid_json")
    assert cause in reply.error["message"]
    assert not gate.engine.received


def test_the_engine_gets_the_gates_reading_and_not_the_clients_bytes(gate):
    headers = [("Content-Type", "Application/JSON; charset=UTF-8")]
    gate.ask(b'\xef\xbb\xbf {"\\u0070rompt" :\r\n"hi"}', path=COMPLETIONS, headers=headers)
    assert gate.engine.received[0].raw.startswith(b'{"prompt":"hi","cache_salt":"')


@pytest.mark.parametrize(
    ("header", "body"),
    [
        (("Content-Type", "application/x-www-form-urlencoded"), PROMPT),
        (("Content-Type", "application/json; charset=utf-7"), PROMPT),
        (("Content-Encoding", "gzip"), gzip.compress(PROMPT, mtime=0)),
        (("Content-Encoding", "gzip"), PROMPT),
    ],
)
def test_only_plain_json_in_utf8_is_taken(gate, header, body):
    assert gate.ask(body, path=COMPLETIONS, headers=[header]).status == 415
    assert not gate.engine.received


@pytest.mark.parametrize(
    ("depth", "status"), [(BODY_DEPTH, 200), (BODY_DEPTH + 1, 400), (10**5, 400)]
)
def test_nesting_is_capped(gate, depth, status):
    lists = depth - 1
    assert gate.ask(with_stop(b"[" * lists + b"]" * lists), path=COMPLETIONS).status == status


def test_a_body_declared_too_large_is_refused_before_it_is_sent(gate):
    reply = gate.ask(b"", headers=[("Content-Length", BODY_BYTES + 1)])
    assert (reply.status, reply.error["message"]) == (413, "the body is larger than 64 MiB")


def test_a_chunked_body_is_refused_at_the_cap_before_it_ends(gate):
    unfinished = b"%x\r\n%s\r\n" % (BODY_BYTES + 1, b" " * (BODY_BYTES + 1))
    assert gate.ask(unfinished, headers=[("Transfer-Encoding", "chunked")]).status == 413


def test_a_body_of_too_many_values_is_refused(gate):
    reply = gate.ask(with_stop(b"[%s0]" % (b"0," * BODY_SEPARATORS)), path=COMPLETIONS)
    assert (reply.status, reply.error["code"]) == (413, "body_too_large")


def test_a_million_token_ids_pass(gate):
    body = json.dumps({"prompt": [123456] * 10**6}).encode()
    assert gate.ask(body, path=COMPLETIONS).status == 200


def test_a_million_words_with_twenty_large_images_pass(gate):
    image = {"url": "data:image/png;base64," + base64.b64encode(bytes(2**20)).decode()}
    parts = [{"type": "text", "text": "word, " * 10**6}]
    parts += [{"type": "image_url", "image_url": image}] * 20
    assert gate.ask({"messages": [{"role": "user", "content": parts}]}).status == 200
    assert gate.engine.received[0].body["messages"][0]["content"] == parts


@pytest.mark.parametrize("extra", [{"cache_salt": "mine", "user": "ada"}, {"request_id": "mine"}])
def test_a_large_body_is_judged_just_as_a_small_one(gate, extra):
    data = json.dumps({"prompt": "héllo", **extra}).encode()
    gate.set_policy(epoch=ONE_BUCKET)
    small, large = (gate.ask(data + b" " * pad, path=COMPLETIONS) for pad in (0, INLINE_BYTES))
    assert (small.status, small.body) == (large.status, large.body)
    assert len({received.raw for received in gate.engine.received}) == (small.status == 200)


def test_a_client_that_waits_for_leave_to_send_gets_it(gate):
    headers = [("Expect", "100-continue"), ("Content-Length", len(PROMPT))]
    with contextlib.closing(gate.send(b"", path=COMPLETIONS, headers=headers)) as connection:
        assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.send(PROMPT)
        assert finish(connection).status == 200
