import asyncio
import json

import pytest
from aiohttp.test_utils import make_mocked_request

from kvseal.core.boundary import tenant_label
from kvseal.core.policy import Policy, TenantPolicy
from kvseal.gate.admin import FORBIDDEN, Admin
from tests.gate.rig import ACME, CHAT, STAMPS, started
from tests.gate.stand_in import StandIn
from tests.support.processes import eventually

pytestmark = pytest.mark.engine

TOKEN = "6b1f0c9e7d2a48b35f"


def test_status_reports_the_files_now_in_force(own_gate):
    ring, policy = own_gate.ring.rotated().staged(), Policy(generation=30)
    ring.save(own_gate.folder / "keyring")
    (own_gate.folder / "policy").write_bytes(policy.dumps())
    assert json.loads(own_gate.admin("/status").body) == {
        "revision": STAMPS["revision"],
        "currentKey": ring.current.id,
        "keys": [ring.current.id, ring.next.id, own_gate.ring.current.id],
        "policy": policy.digest,
        "engine": None,
        "fault": None,
        "store": None,
        "usage": {"promptTokens": 0, "cachedTokens": 0},
        "adapters": None,
        "staleRequests": 0,
        "staleRequestsByTenant": {},
        "tenantsSeen": 0,
        "policyTenantsSeen": [],
    }


def test_status_tells_a_blocked_tenant_that_has_called_from_a_misspelt_one(gate):
    gate.set_policy(tenants=dict.fromkeys(("Acme", "acme"), TenantPolicy(blocked=True)))
    assert gate.ask().status == 403
    assert gate.status()["policyTenantsSeen"] == [tenant_label(gate.ring, "acme")]


@pytest.fixture(scope="module")
def guarded():
    with started(env={"KVSEAL_ADMIN_TOKEN": TOKEN}) as rig:
        yield rig


@pytest.mark.parametrize("path", ["/status", "/usage", "/metrics"])
def test_the_admin_port_tells_a_tenant_nothing(guarded, path):
    guarded.port, clients = guarded.admin_port, guarded.port
    try:
        by_header = [guarded.ask(b"", method="GET", path=path, key=k) for k in (ACME, None, TOKEN)]
    finally:
        guarded.port = clients
    by_query = [guarded.admin(f"{path}?token={one}") for one in ("", TOKEN[:-1], "%ff", TOKEN)]
    assert [reply.status for reply in by_header] == [403, 403, 200]
    assert [reply.status for reply in by_query] == [403, 403, 403, 200]
    assert {reply.body.decode().strip() for reply in by_header[:2] + by_query[:3]} == {FORBIDDEN}
    assert TOKEN not in guarded.log_text()


def test_probes_need_no_token_and_are_told_no_cause(guarded):
    assert [guarded.admin(path).status for path in ("/healthz", "/readyz")] == [200, 200]
    guarded.engine.healthy = False
    eventually(lambda: guarded.admin("/readyz").body == b"not ready\n")
    assert b"the engine is not healthy" in guarded.admin(f"/readyz?token={TOKEN}").body
    guarded.engine.healthy = True


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.0.0.7", "gate.example.com"])
def test_with_no_token_only_a_port_on_loopback_is_open(host):
    admin = Admin(gate=None, connections=None, host=host, token=None)
    request = make_mocked_request("GET", "/metrics?token=")
    assert asyncio.run(admin.handle(request)).status == 403


def test_a_dead_engine_fails_the_very_next_readiness_probe():
    # The gate's own watch would not notice for an hour.
    with started(limits={"server.WATCH_SECONDS": 3600, "engine.BRIEF_SECONDS": 60}) as gate:
        gate.engine.stop()
        assert gate.admin("/readyz").status == 503


def test_status_holds_the_engines_own(gate):
    gate.engine.status = {"policy": "0123", "staleCached": 2}
    assert gate.status()["engine"] == gate.engine.status


def test_status_gives_the_stores_state_as_the_engine_sees_it(gate):
    gate.engine.status = {"store": {"answered": False, "error": "redis:1: Connection refused"}}
    assert gate.status()["store"] == gate.engine.status["store"]


def test_status_gives_the_fault_of_an_engine_that_is_not_healthy(own_gate):
    own_gate.engine.healthy, own_gate.engine.status = False, {"fault": "the self-test failed"}
    eventually(lambda: own_gate.admin("/readyz").status == 503)
    assert own_gate.status()["fault"] == "the self-test failed"


def test_metrics_hold_the_engines_beside_the_gates(gate):
    labels = {"route": CHAT, "status": "401", "outcome": "invalid_api_key"}
    before = gate.metric("kvseal_gate_requests_total", **labels)
    gate.ask(key=None)
    assert gate.metric("kvseal_gate_requests_total", **labels) == before + 1
    assert gate.metric("kvseal_gate_engine_up") == 1
    assert gate.metric("vllm:num_requests_running") == 3


def test_an_engine_that_is_not_healthy_gets_no_request_until_it_is(own_gate):
    own_gate.engine.healthy = False
    eventually(lambda: own_gate.admin("/readyz").status == 503)
    reply = own_gate.ask()
    assert (reply.status, reply.error["code"]) == (503, "engine_unavailable")
    assert not own_gate.engine.received
    own_gate.engine.healthy = True
    eventually(lambda: own_gate.ask().status == 200)


def test_the_gate_outlives_its_engine_and_serves_the_next(own_gate):
    own_gate.engine.stop()
    assert own_gate.ask().status == 503
    assert own_gate.admin("/healthz").status == 200
    eventually(lambda: own_gate.metric("kvseal_gate_engine_up") == 0)
    (own_gate.folder / "engine.sock").unlink()
    own_gate.engine = StandIn(own_gate.folder / "engine.sock")
    eventually(lambda: own_gate.ask().status == 200)


@pytest.mark.parametrize("name", ["keyring", "policy", "keys"])
def test_nothing_is_served_while_a_mounted_file_does_not_load(own_gate, name):
    path = own_gate.folder / name
    aside = path.rename(own_gate.folder / "aside")
    path.write_text("damaged")
    eventually(lambda: str(path) in own_gate.log_text())
    ready, reply = own_gate.admin("/readyz"), own_gate.ask()
    assert (ready.status, reply.status, reply.error["code"]) == (503, 503, "files_unavailable")
    assert str(path) in ready.body.decode()
    assert str(path) not in reply.body.decode()
    path.unlink()
    aside.rename(path)
    eventually(lambda: own_gate.ask().status == 200)
