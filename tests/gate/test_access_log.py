import pytest

from kvseal.core.boundary import tenant_label
from tests.gate.rig import ACME, CHAT, HELLO
from tests.support.processes import eventually

pytestmark = pytest.mark.engine


def line_of(gate, reply):
    [line] = eventually(lambda: gate.access_lines(reply.headers["X-Request-Id"]))
    return line


def test_a_request_has_one_line_with_its_id_label_and_digest(gate):
    line = line_of(gate, gate.ask())
    assert line == {
        "requestId": gate.engine.received[0].headers["X-Request-Id"],
        "route": CHAT,
        "status": 200,
        "outcome": "relayed",
        "tenantLabel": tenant_label(gate.ring, "acme"),
        "boundaryDigest": gate.digest("acme"),
        "droppedFields": 0,
        "cachedTokens": None,
        "seconds": line["seconds"],
    }


def test_the_line_has_the_cached_tokens_that_the_engine_reports(gate):
    body = b'{"text":"\\"cached_tokens\\":7,","usage":{"details":{"cached_tokens":128}}}'
    gate.engine.answer = lambda exchange: exchange.reply(200, body)
    assert line_of(gate, gate.ask())["cachedTokens"] == 128


@pytest.mark.parametrize("asked", [False, True])
def test_a_streams_usage_reaches_the_log_and_only_a_client_that_asked(gate, asked):
    usage = b'data: {"choices":[],"usage":{"details":{"cached_tokens":128}}}\n\n'
    gate.engine.stream(b"data: first\n\n", usage)
    reply = gate.ask(HELLO | {"stream": True, "stream_options": {"include_usage": asked}})
    assert gate.engine.received[0].body["stream_options"] == {"include_usage": True}
    assert reply.body == b"data: first\n\n" + usage * asked
    assert line_of(gate, reply)["cachedTokens"] == 128


def test_a_refusal_has_a_line_that_says_why(gate):
    line = line_of(gate, gate.ask(key="wrong"))
    assert (line["status"], line["outcome"], line["tenantLabel"]) == (401, "invalid_api_key", None)


def test_nothing_that_a_client_wrote_reaches_the_log_or_the_metrics(gate):
    secret = "swordfish"
    gate.ask({"messages": [{"role": "user", "content": secret}], "cache_salt": secret})
    gate.ask(headers=[("X-Request-Id", secret), ("X-Kvseal-Session", secret)])
    gate.ask(HELLO | {secret: 1})
    gate.ask(path=f"/{secret}?{secret}")
    gate.ask(key=secret)
    # aiohttp's parser refuses these two itself, and its errors quote them.
    assert gate.ask(key=f"{secret}\0").status == 400
    assert (
        gate.ask(f"{secret}\r\n".encode(), headers=[("Transfer-Encoding", "chunked")]).status == 400
    )
    line_of(gate, gate.ask())
    recorded = gate.log_text() + gate.admin("/metrics").body.decode()
    signed = gate.engine.received[-1].body["cache_salt"]
    assert not [text for text in (secret, ACME, "acme", signed) if text in recorded]
