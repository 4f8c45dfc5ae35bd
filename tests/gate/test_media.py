"""No URL here is ever fetched: the stand-in only records what it is sent."""

import json

import pytest

from tests.gate.rig import CHAT, MESSAGES, RESPONSES, started

pytestmark = pytest.mark.engine

INLINE, ALLOWED = "data:image/png;base64,AAAA", "https://cdn.example/a.png?size=2"
URL = "<url>"


def said(part):
    return [{"role": "user", "content": [part]}]


IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}
PART = {"type": "image_url", "image_url": {"url": URL}}
PLACES = [
    (CHAT, {"messages": said(PART)}),
    (CHAT, {"messages": said({"video_url": URL})}),
    (CHAT, {"messages": said({"type": "text", "text": "hi", "audio_url": {"url": URL}})}),
    (RESPONSES, {"input": said({"type": "input_image", "image_url": URL})}),
    (RESPONSES, {"input": [{"type": "function_call_output", "output": [{"image_url": URL}]}]}),
    (MESSAGES, {"messages": said(IMAGE)}),
    (MESSAGES, {"messages": said({"type": "tool_result", "content": [IMAGE]})}),
    ("/v1/messages/count_tokens", {"messages": said(IMAGE)}),
    ("/tokenize", {"messages": said(PART)}),
    ("/v1/embeddings", {"input": [said(PART)]}),
    ("/v1/rerank", {"query": "hi", "documents": [{"content": [PART]}]}),
]


@pytest.fixture(scope="module")
def media_gate():
    with started("--media-host", "CDN.example") as rig:
        yield rig


def status(gate, url, path=CHAT, body=PLACES[0][1]):
    data = json.dumps(body).replace(json.dumps(URL), json.dumps(url))
    return gate.ask(data.encode(), path=path).status


@pytest.mark.parametrize(("path", "body"), PLACES)
def test_media_is_inline_or_from_an_allowed_host_wherever_it_stands(media_gate, path, body):
    urls = (INLINE, ALLOWED, "https://other.example/a.png")
    assert [status(media_gate, url, path, body) for url in urls] == [200, 200, 400]


def test_no_host_is_allowed_unless_it_is_named(gate):
    assert [status(gate, url) for url in (INLINE, ALLOWED)] == [200, 400]


@pytest.mark.parametrize(
    "url",
    [
        "http://cdn.example/a.png",
        "file:///media/a.png",
        "/media/a.png",
        "https://cdn.example:8443/a.png",
        "https://cdn.example.other.example/a.png",
        "https://cdn.example@other.example/a.png",
        "https://cdn.example\\@other.example/a.png",
        "https://cdn.example/a b.png",
        f" {INLINE}",
    ],
)
def test_a_url_that_only_resembles_an_allowed_one_is_refused(media_gate, url):
    assert status(media_gate, url) == 400


def test_a_clients_id_for_its_media_never_reaches_the_engine(gate):
    part = {"type": "image_url", "image_url": {"url": INLINE}}
    assert gate.ask({"messages": said(part | {"uuid": "chosen"})}).status == 200
    assert gate.engine.received[0].body["messages"] == said(part)
