"""What the clients' port answers with no key: /health, and a browser's preflight."""

import argparse

import pytest
from aiohttp.test_utils import make_mocked_request

from kvseal.cli.gate import origin
from kvseal.gate import origins
from tests.gate.rig import started
from tests.support.processes import eventually

APP, OTHER = "https://app.example.com", "https://app.example.com.other.test"
ALLOWED = "Access-Control-Allow-Origin"


@pytest.fixture(scope="module")
def for_app():
    with started("--allowed-origin", f"{APP}/") as rig:
        yield rig


def health(gate):
    reply = gate.ask(b"", method="GET", path="/health", key=None)
    return reply.status, reply.body


def preflight(gate, page, names="authorization,x-stainless-os"):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": names}
    return gate.ask(b"", method="OPTIONS", key=None, headers=[("Origin", page), *asked.items()])


@pytest.mark.engine
def test_health_tells_anyone_whether_the_gate_is_ready_and_nothing_more(gate):
    assert health(gate) == (200, b"")
    (gate.folder / "policy").write_text("damaged")
    assert health(gate) == (503, b"")
    gate.set_policy()
    gate.engine.healthy = False
    eventually(lambda: health(gate) == (503, b""))
    gate.engine.healthy = True
    eventually(lambda: health(gate) == (200, b""))


@pytest.mark.engine
def test_an_allowed_page_may_send_its_headers(for_app):
    reply = preflight(for_app, APP)
    assert (reply.status, reply.headers[ALLOWED]) == (204, APP)
    assert reply.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    assert "POST" in reply.headers["Access-Control-Allow-Methods"]
    assert "Access-Control-Allow-Credentials" not in reply.headers
    assert preflight(for_app, APP, "caf\xe9").headers["Access-Control-Allow-Headers"] == ""
    assert not for_app.engine.received


@pytest.mark.engine
def test_an_allowed_page_still_needs_a_key_and_can_read_a_stream_or_a_refusal(for_app):
    for_app.engine.stream(b"data: first\n\n")
    page = [("Origin", APP)]
    replies = [for_app.ask(headers=page), for_app.ask(headers=page, key=None)]
    assert [(one.status, one.headers[ALLOWED]) for one in replies] == [(200, APP), (401, APP)]
    assert "Retry-After" in replies[0].headers["Access-Control-Expose-Headers"]
    for_app.engine.reset()


@pytest.mark.engine
def test_no_other_page_is_allowed_and_by_default_none_is(for_app, gate):
    for rig, page in [(for_app, OTHER), (for_app, "null"), (gate, APP)]:
        refused = preflight(rig, page)
        assert (refused.status, refused.headers[ALLOWED]) == (403, None)
        assert "gate.allowedOrigins" in refused.error["message"]
        assert rig.ask(headers=[("Origin", page)]).headers[ALLOWED] is None
        rig.engine.reset()


def test_a_star_allows_every_page():
    request, allowed = make_mocked_request("OPTIONS", "/", {"Origin": OTHER}), {origin("*")}
    assert origins.reply_headers(request, allowed)[ALLOWED] == "*"
    assert "POST" in origins.preflight_headers(request, allowed)["Access-Control-Allow-Methods"]


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("HTTPS://App.Example.com/", APP),
        (f"{APP}:443", APP),
        ("http://localhost:443", "http://localhost:443"),
        ("http://[::1]:3000", "http://[::1]:3000"),
        ("vscode-webview://abc", "vscode-webview://abc"),
    ],
)
def test_an_origin_is_read_as_a_browser_would_send_it(typed, sent):
    assert origin(typed) == sent


@pytest.mark.parametrize("typed", ["app.example.com", f"{APP}/chat", "https://*.a.com", "null", ""])
def test_what_no_browser_would_send_as_its_origin_is_refused(typed):
    with pytest.raises(argparse.ArgumentTypeError, match="with no path"):
        origin(typed)
