import json

import pytest

from devcluster.setup.engine import engine_prefix
from devcluster.setup.makers import makers_package
from kvseal.engines.supported import BY_PACKAGE
from kvseal.gate.screening.engines import ROUTES
from tests.gate.classifying import assert_refused, declared_in, unclassified
from tests.gate.rig import BODIES, CHAT, HELLO, MESSAGES, ZEPHYR

pytestmark = pytest.mark.engine

VLLM = ROUTES["vllm"]


def test_the_gate_has_routes_for_every_engine():
    assert ROUTES.keys() == BY_PACKAGE.keys()


@pytest.mark.parametrize("installed", [engine_prefix, makers_package])
def test_every_route_in_the_engines_source_is_classified(installed):
    """A running engine shows only those of its model and flags; test_real_engine.py walks them."""
    site = next(installed().glob("lib/python3*/site-packages"), installed())
    declared = declared_in(site / "vllm" / "entrypoints")
    assert {CHAT, "/v1/embeddings", "/v1/realtime", "/inference/v1/abort_requests"} <= declared
    assert unclassified("vllm", declared | {"/from_a_newer_engine"}) == {"/from_a_newer_engine"}


@pytest.mark.parametrize("path", BODIES)
def test_each_route_that_runs_the_model_is_salted_for_its_caller(gate, path):
    assert gate.salt(BODIES[path], path=path).boundary_digest == gate.digest("acme")
    assert gate.salt(BODIES[path], path=path, key=ZEPHYR).boundary_digest == gate.digest("zephyr")
    assert gate.engine.received[0].path == path


@pytest.mark.parametrize("route", VLLM.served.values(), ids=VLLM.served)
def test_no_route_is_served_without_an_identity(gate, route):
    assert gate.ask(method=route.method, path=route.path, key=None).status == 401
    assert not gate.engine.received


@pytest.mark.parametrize(
    ("route", "reason"),
    [
        ("GET /metrics", "admin port"),
        ("GET /kvseal/status", "admin port"),
        ("POST /invocations", "does not screen"),
        ("POST /v1/chat/completions/batch", "does not screen"),
        ("POST /v1/load_lora_adapter", "measured"),
        ("POST /reset_prefix_cache", "every tenant"),
        ("POST /v1/audio/transcriptions", "no salt"),
        ("POST /v1/completions/render", "salts included"),
        ("POST /v1/responses/render", "salts included"),
        ("POST /v1/responses/resp_1/cancel", "background"),
        ("GET /status", "does not know it"),
        ("POST /v1/completions/", "does not know it"),
        ("POST /v1/completions/../../invocations", "does not know it"),
        ("POST /v1/chat%2Fcompletions", "does not know it"),
    ],
)
def test_every_other_route_is_refused_with_the_reason(gate, route, reason):
    assert_refused(gate, route, reason)


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "OPTIONS"])
def test_every_other_method_is_refused(gate, method):
    reply = gate.ask(method=method, path=CHAT)
    assert (reply.status, reply.headers["Allow"]) == (405, "POST")
    assert not gate.engine.received


def test_anthropics_routes_refuse_in_anthropics_shape(gate):
    refusal = json.loads(gate.ask(HELLO, path=MESSAGES, key="wrong").body)
    assert (refusal["type"], refusal["error"]["type"]) == ("error", "authentication_error")
