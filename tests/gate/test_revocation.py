import contextlib

import pytest

from kvseal.core.policy import TenantPolicy
from tests.gate.rig import ACME, ZEPHYR, finish, started
from tests.gate.streaming import RESUMABLE, after
from tests.gate.test_resume import abandoned
from tests.support.processes import eventually

pytestmark = pytest.mark.engine

OTHER = "sk-other-0123456789"
# Each way of shutting acme's key out, and what its requests are then told.
WAYS = {
    "blocked": (lambda gate: gate.set_policy(tenants={"acme": TenantPolicy(blocked=True)}), 403),
    "removed": (lambda gate: (gate.keys / "acme").unlink(), 401),
    "revoked": (lambda gate: (gate.keys / "acme").write_text(OTHER), 401),
}


@pytest.fixture(scope="module")
def revoking():
    with started("--resume-grace", "3600") as rig:
        yield rig


@pytest.fixture
def gate(revoking):
    revoking.set_policy()
    revoking.engine.reset()
    (revoking.keys / "acme").write_text(f"{ACME}\n{OTHER}")
    eventually(lambda: revoking.ask().status == revoking.ask(key=OTHER).status == 200)
    revoking.engine.reset()
    return revoking


@pytest.mark.parametrize("way", WAYS)
def test_a_key_that_is_shut_out_during_its_upload_starts_no_work(way):
    shut_out, status = WAYS[way]
    # No sweep ends the request first.
    with started(limits={"server.WATCH_SECONDS": 3600}) as gate:
        binder = after(abandoned(gate))
        gate.engine.reset()
        uploads = [gate.begin_upload(), gate.begin_upload(headers=binder)]
        control = gate.begin_upload(key=ZEPHYR)
        shut_out(gate)
        assert [send_the_rest().status for send_the_rest in uploads] == [status, status]
        assert not gate.engine.received
        assert control().status == 200


def test_a_key_that_changes_hands_during_its_upload_is_refused():
    with started(limits={"server.WATCH_SECONDS": 3600}) as gate:
        send_the_rest = gate.begin_upload()
        (gate.keys / "acme").replace(gate.keys / "zephyr")
        assert (send_the_rest().status, gate.ask().status) == (401, 200)


def test_a_gateways_key_that_is_revoked_during_an_upload_starts_no_work(gateway):
    send_the_rest = gateway.begin_upload(headers=[("X-Team", "acme")])
    gateway.gateway_keys.write_text(OTHER)
    assert send_the_rest().status == 401


@pytest.mark.parametrize("headers", [[], RESUMABLE], ids=["plain", "resumable"])
@pytest.mark.parametrize("way", WAYS)
def test_shutting_a_tenant_out_ends_its_open_stream_and_no_other(gate, way, headers):
    release = gate.engine.hold_streams()
    with contextlib.closing(gate.send(key=ZEPHYR)) as bystander:
        spared = bystander.getresponse()

        def endless(exchange):
            exchange.begin_stream()
            exchange.chunk(b"data: first\n\n")
            exchange.wait_for_hangup()

        gate.engine.answer = endless
        with contextlib.closing(gate.send(headers=headers)) as connection:
            stream = connection.getresponse()
            assert stream.fp.peek()
            WAYS[way][0](gate)
            # No last chunk, and no refusal in the middle of the reply either.
            assert stream.fp.read().endswith(b"data: first\n\n\r\n")
        assert gate.engine.hung_up.wait(30)
        release.set()
        assert spared.read().endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("way", WAYS)
def test_a_stream_that_waits_for_its_client_to_come_back_ends_too(gate, way):
    abandoned(gate)
    WAYS[way][0](gate)
    assert gate.engine.hung_up.wait(30)
    eventually(lambda: gate.metric("kvseal_gate_resume_bytes") == 0)


@pytest.mark.parametrize("way", WAYS)
def test_a_request_that_waits_for_its_reply_is_told_why_it_ended(gate, way):
    shut_out, status = WAYS[way]
    gate.engine.answer = lambda exchange: exchange.wait_for_hangup()
    connection = gate.send()
    eventually(lambda: gate.engine.received)
    shut_out(gate)
    assert finish(connection).status == status
    assert gate.engine.hung_up.wait(30)


def test_a_new_key_a_purge_or_a_damaged_policy_ends_no_stream(gate):
    release = gate.engine.hold_streams()
    with contextlib.closing(gate.send(key=OTHER)) as connection:
        stream = connection.getresponse()
        (gate.folder / "draft").write_text(f"{OTHER}\nsk-newer-0123456789")
        (gate.folder / "draft").replace(gate.keys / "acme")
        gate.set_policy(tenants={"acme": TenantPolicy(generation=1)})
        assert gate.status()["staleRequests"] == 1
        (gate.folder / "policy").write_text("damaged")
        assert gate.admin("/status").status == 503
        release.set()
        assert stream.read().endswith(b"[DONE]\n\n")
