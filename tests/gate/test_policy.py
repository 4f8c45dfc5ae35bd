import contextlib

import pytest

from kvseal.core.boundary import tenant_label
from kvseal.core.policy import TenantPolicy
from kvseal.core.salt import Salt
from tests.gate.rig import HELLO, STAMPS, ZEPHYR
from tests.support.processes import eventually

pytestmark = pytest.mark.engine

HEADERS = {
    "user": "X-User",
    "bot": "X-Bot",
    "session": "X-Kvseal-Session",
    "agent": "X-Kvseal-Agent",
}
REFUSED = {"X-Kvseal-Salt": "refused"}


def shared(gateway, first, second):
    """Whether two requests of one tenant get the same boundary."""

    def digest(names):
        headers = [(HEADERS[name], value) for name, value in names.items() if name in HEADERS]
        body = HELLO | {name: value for name, value in names.items() if name not in HEADERS}
        return gateway.salt(body, headers=[("X-Team", "acme"), *headers]).boundary_digest

    return digest(first) == digest(second)


ADA, BOB = {"user": "ada"}, {"user": "bob"}
ONE, TWO = {"session": "1"}, {"session": "2"}


@pytest.mark.parametrize(
    ("first", "second", "scopes"),
    [
        ({}, {}, "Tenant"),
        (ADA, BOB, "Tenant"),
        (ADA, ADA, "Tenant User"),
        (ADA | ONE, ADA | ONE, "Tenant User Session"),
        (ADA | ONE, ADA | TWO, ""),
        (ADA | ONE, BOB | ONE, ""),
        (ONE, ONE, "Tenant"),
    ],
)
def test_each_scope_shares_only_what_it_names(gateway, first, second, scopes):
    for scope in ("Tenant", "User", "Session", "Request"):
        gateway.set_policy(scope=scope)
        assert shared(gateway, first, second) == (scope in scopes), scope


def test_api_keys_name_no_user_so_a_session_is_the_tenants(gate):
    gate.set_policy(scope="Session")
    session = [("X-Kvseal-Session", "1")]
    assert gate.salt(headers=session).boundary_digest == gate.digest("acme", session="1")


@pytest.mark.parametrize("scope", ["Tenant", "User", "Session"])
@pytest.mark.parametrize("name", ["bot", "agent", "cache_salt", "prompt_cache_key"])
def test_an_agent_a_salt_and_a_cache_key_narrow_every_scope(gateway, scope, name):
    gateway.set_policy(scope=scope)
    base = ADA | ONE
    assert shared(gateway, base | {name: "a"}, base | {name: "a"})
    assert not shared(gateway, base | {name: "a"}, base | {name: "b"})
    assert not shared(gateway, base | {name: "a"}, base)


def test_a_header_neither_leaves_nor_enters_a_proven_agents_namespace(gateway):
    assert not shared(gateway, {"bot": "a", "agent": "b"}, {"bot": "b"})
    assert not shared(gateway, {"bot": "a", "agent": "b"}, {"agent": "b"})
    assert not shared(gateway, {"agent": "a"}, {"bot": "a"})


def test_the_switch_gives_every_request_a_boundary_of_its_own_at_once(gate):
    gate.set_policy(enabled=False)
    assert len({gate.salt().boundary_digest, gate.salt().boundary_digest, gate.digest("acme")}) == 3
    gate.set_policy()
    assert gate.salt().boundary_digest == gate.digest("acme")


@pytest.mark.parametrize("own", [TenantPolicy(cache=False), TenantPolicy(scope="Request")])
def test_one_tenants_settings_leave_the_others_alone(gate, own):
    gate.set_policy(tenants={"acme": own})
    assert gate.salt().boundary_digest != gate.salt().boundary_digest
    assert gate.salt(key=ZEPHYR).boundary_digest == gate.digest("zephyr")


def test_a_blocked_tenant_gets_a_403(gate):
    gate.set_policy(tenants={"acme": TenantPolicy(blocked=True)})
    reply = gate.ask()
    assert (reply.status, reply.error["code"]) == (403, "tenant_blocked")
    assert not gate.engine.received
    assert gate.ask(key=ZEPHYR).status == 200


def test_a_tenants_generation_is_its_own(gate):
    gate.set_policy(generation=2, tenants={"acme": TenantPolicy(generation=5)})
    assert (gate.salt().generation, gate.salt(key=ZEPHYR).generation) == (5, 2)


def test_a_slow_upload_does_not_carry_an_old_generation_past_a_purge(gate):
    send_the_rest = gate.begin_upload()
    gate.set_policy(generation=7)
    send_the_rest()
    signed = gate.engine.received[0].body["cache_salt"]
    assert Salt.verify(signed, gate.ring, STAMPS["revision"]).generation == 7


def test_status_counts_the_requests_that_began_before_a_purge_or_a_new_keyring(own_gate):
    release = own_gate.engine.hold_streams()
    with (
        contextlib.closing(own_gate.send()) as acme,
        contextlib.closing(own_gate.send(key=ZEPHYR)) as zephyr,
    ):
        streams = [acme.getresponse(), zephyr.getresponse()]
        own_gate.ring.rotated().save(own_gate.folder / "keyring")
        assert (own_gate.status()["staleRequests"], own_gate.status()["tenantsSeen"]) == (0, 2)
        own_gate.set_policy(tenants={"acme": TenantPolicy(generation=1)})
        assert own_gate.status()["staleRequests"] == 1
        assert own_gate.status()["staleRequestsByTenant"] == {
            tenant_label(own_gate.ring, "acme"): 1
        }
        own_gate.replace_ring()
        assert own_gate.status()["staleRequests"] == 2
        release.set()
        assert all(stream.read().endswith(b"[DONE]\n\n") for stream in streams)
    eventually(lambda: own_gate.status()["staleRequests"] == 0)


def test_a_request_that_meets_a_new_keyring_at_the_engine_is_signed_again(gate):
    usual = gate.engine.answer

    def answer(exchange):
        gate.replace_ring()
        gate.engine.answer = usual
        exchange.reply(400, b"{}", **REFUSED)

    gate.engine.answer = answer
    assert gate.salt().boundary_digest == gate.digest("acme")
    assert len(gate.engine.received) == 2


def test_a_refused_salt_is_not_sent_twice_and_is_not_the_clients_fault(gate):
    gate.engine.answer = lambda exchange: exchange.reply(400, b"{}", **REFUSED)
    reply = gate.ask()
    assert (reply.status, reply.error["code"]) == (503, "salt_refused")
    assert len(gate.engine.received) == 1
