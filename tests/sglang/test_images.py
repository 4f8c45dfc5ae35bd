"""A live engine with a model that sees."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kvseal.core.policy import TenantPolicy
from tests.conformance.steps import apply
from tests.sglang import tiny_models
from tests.sglang.test_models import serving
from tests.vllm.pod import signed

pytestmark = [pytest.mark.engine, pytest.mark.wide, pytest.mark.xdist_group("sglang-images")]

SIDE = 224


@pytest.fixture(scope="module")
def seeing(runtime, sockets, store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    model = tiny_models.write_seeing(folder / "model")
    args = ["--mm-attention-backend=sdpa", "--allow-private-media-hosts"]
    with serving(model, args, folder, runtime, sockets, store) as live:
        yield live


def image(shade):
    pixels = b"P6 %d %d 255\n" % (SIDE, SIDE) + bytes([shade, 9, 200]) * SIDE * SIDE
    return f"data:image/x-portable-pixmap;base64,{base64.b64encode(pixels).decode()}"


def ask(engine, salt, url, text="What is this?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    body = {"messages": [{"role": "user", "content": parts}], "cache_salt": salt}
    body |= {"max_tokens": 2, "temperature": 0, "logprobs": True}
    status, text = engine.request("/v1/chat/completions", body)
    return status, json.loads(text)


def seen(engine, salt, shade):
    """The hit, and the log probability of the answer's first token."""
    status, answer = ask(engine, salt, image(shade))
    assert status == 200, answer
    first = answer["choices"][0]["logprobs"]["content"][0]["logprob"]
    details = answer["usage"]["prompt_tokens_details"] or {}
    return details.get("cached_tokens", 0), round(first, 3)


def test_an_image_is_a_hit_in_its_boundary_alone_and_not_stored(seeing, store):
    engine, env = seeing
    hit, answer = seen(engine, signed(env, "acme"), 1)
    assert hit == 0
    assert seen(engine, signed(env, "zephyr"), 1) == (0, answer)
    assert seen(engine, signed(env, "acme"), 1) == (64, answer)
    other_hit, other_answer = seen(engine, signed(env, "acme"), 250)
    assert (other_hit, other_answer == answer) == (0, False)
    apply(engine, env, tenants=dict.fromkeys(("acme", "zephyr"), TenantPolicy(generation=1)))
    assert (engine.pool(), store.keys(env, "acme")) == ({}, set())


def test_a_bad_image_fails_its_own_request_alone(seeing, tmp_path):
    engine, env = seeing
    salt = signed(env, "careless")
    (file := tmp_path / "image.ppm").write_bytes(base64.b64decode(image(1).partition(",")[2]))
    for url in ("data:image/png;base64,AAAA", str(file), file.as_uri()):
        assert ask(engine, salt, url)[0] == 400, url
    for marks in ("<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"):
        assert ask(engine, salt, image(2), marks)[0] in (400, 500), marks
    ask(engine, salt, image(2), "<|vision_start|>")
    assert seen(engine, salt, 3)[0] == 0


def test_a_redirect_is_not_followed(seeing):
    engine, env = seeing
    asked = []

    class Host(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path == "/image" else 302)
            self.send_header("Location", "/image")
            self.end_headers()
            self.wfile.write(base64.b64decode(image(4).partition(",")[2]))

    with HTTPServer(("127.0.0.1", 0), Host) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        url, salt = f"http://127.0.0.1:{host.server_port}", signed(env, "careless")
        served = [ask(engine, salt, url + path)[0] == 200 for path in ("/image", "/moved")]
        host.shutdown()
    assert (served, asked) == ([True, False], ["/image", "/moved"])
