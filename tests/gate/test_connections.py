"""Floods of connections, at a gate that may have only 1,024 descriptors."""

import asyncio
import contextlib
import gc
import resource
import select
import socket

import pytest

from kvseal.core.errors import ConfigError
from kvseal.gate.limits import ADMIN_CONNECTIONS, ASSURED_REQUESTS, LARGE_HEADS
from kvseal.gate.ports.listener import listening
from kvseal.gate.ports.pool import Pool
from tests.gate.rig import ACME, POSTED, WHOLE, ZEPHYR, finish, started
from tests.gate.streaming import after
from tests.gate.test_resume import abandoned
from tests.gate.test_stored import fetch, respond
from tests.gate.test_tls import issue
from tests.support.processes import eventually, free_port

pytestmark = pytest.mark.engine

FLOOD, CAPACITY = 1100, 416
# Only the caps make room, since no connection ever runs out of time.
LIMITED = {
    "under": ["prlimit", "--nofile=1024"],
    "limits": {"limits.HEAD_SECONDS": 3600, "limits.BODY_PAUSE_SECONDS": 3600},
}
NEW_KEY = "sk-newcomer-0123456789"


@pytest.fixture(scope="module")
def limited():
    with started(**LIMITED) as rig:
        yield rig


@pytest.fixture
def gate(limited):
    eventually(lambda: limited.metric("kvseal_gate_connections") == 0)
    limited.engine.reset()
    return limited


@pytest.fixture
def held():
    """Keeps what it is given open until the test ends."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        yield lambda one: stack.enter_context(contextlib.closing(one))


def is_open(sock):
    """Reads whatever has come."""
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    with contextlib.suppress(ConnectionError):
        while poll.poll(0):
            if not sock.recv(2**16):
                return False
        return True
    return False


def assert_all_goes_on(gate):
    assert [gate.ask(key=ZEPHYR).status for _ in range(20)] == [200] * 20
    assert [gate.admin(path).status for path in ("/healthz", "/readyz", "/status")] == [200] * 3
    (gate.keys / "newcomer").write_text(NEW_KEY)
    eventually(lambda: gate.ask(key=NEW_KEY).status == 200)
    (gate.keys / "newcomer").unlink()
    assert gate.ask(key=NEW_KEY).status == 401


FLOODS = {
    "silent": b"",
    "slow heads": POSTED,
    "idle after a request": POSTED.replace(b"/v1/completions", b"/v1/none") + b"\r\n",
    "slow bodies": POSTED + b"Content-Length: 1000\r\n\r\n{",
    "slow bodies with no key": b"POST / HTTP/1.1\r\nHost: gate\r\nContent-Length: 1000\r\n\r\n{",
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_of_connections_stops_no_tenant_probe_or_key_reload(gate, held, kind):
    release = gate.engine.hold_streams()
    stream = held(gate.send(key=ZEPHYR)).getresponse()
    gate.engine.reset()
    flood = [held(gate.connect(FLOODS[kind])) for _ in range(FLOOD)]
    assert_all_goes_on(gate)
    assert sum(map(is_open, flood)) <= CAPACITY
    release.set()
    assert stream.read().endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("port", ["port", "replica_port"])
def test_handshakes_that_never_finish_count_too(tmp_path, held, port):
    trust = issue(tmp_path)
    with started("--tls", tmp_path, **LIMITED) as gate:
        gate.tls = trust
        for _ in range(FLOOD):
            held(gate.connect(b"\x16\x03", getattr(gate, port)))
        assert_all_goes_on(gate)


@pytest.mark.parametrize("sent", [b"", b"GET /drained HTTP/1.1\r\nHost: gate\r\n\r\n"])
def test_a_flood_of_the_admin_port_spares_the_kubelets_hook(gate, held, sent):
    hook = held(gate.send_admin("/drained"))
    flood = [held(gate.connect(sent, gate.admin_port, "127.0.0.2")) for _ in range(FLOOD)]
    assert_all_goes_on(gate)
    assert is_open(hook.sock)
    assert sum(map(is_open, flood)) <= ADMIN_CONNECTIONS


def test_a_flood_makes_room_at_its_own_cost(gate, held):
    """Neither a slow newcomer from elsewhere nor a tenant's idle connection is shed for it."""
    newcomer, idle = held(gate.connect()), held(gate.send(key=ZEPHYR))
    idle.getresponse().read()
    for _ in range(FLOOD):
        held(gate.connect(source="127.0.0.2"))
    assert gate.ask().status == 200
    assert is_open(idle.sock)
    newcomer.sendall(WHOLE)
    assert newcomer.recv(12) == b"HTTP/1.1 200"
    assert gate.metric("kvseal_gate_connections_shed_total", cap="full") >= FLOOD - CAPACITY


def test_a_tenant_keeps_at_most_half_of_the_connections(gate, held):
    connections = [held(gate.connect()) for _ in range(CAPACITY // 2 + 10)]
    for sock in connections:
        sock.sendall(FLOODS["idle after a request"])
        assert sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 404"
    kept = [False] * 10 + [True] * (CAPACITY // 2)
    eventually(lambda: list(map(is_open, connections)) == kept)


def test_tenants_that_fill_the_gate_together_leave_room_for_a_third(gate, held):
    def upload(key):
        headers = [("Content-Length", 1000), ("Expect", "100-continue")]
        connection = held(gate.send(b"", headers=headers, **key))
        if connection.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100":
            return "let in"
        return finish(connection).error["code"]

    (gate.keys / "third").write_text(third := "sk-third-0123456789")
    eventually(lambda: gate.ask(key=third).status == 200)
    for key, count, refusal in (
        ({}, CAPACITY // 2, "too_many_requests"),
        ({"key": ZEPHYR}, CAPACITY // 4, "gate_full"),
        ({"key": third}, ASSURED_REQUESTS, "gate_full"),
    ):
        assert [upload(key) for _ in range(count + 1)] == ["let in"] * count + [refusal]


def test_only_so_many_large_heads_may_be_unfinished(gate, held):
    small = held(gate.connect(POSTED))
    head = POSTED + b"X-Long: %s\r\n" % (b"x" * 16000)
    flood = [held(gate.connect(head)) for _ in range(LARGE_HEADS + 20)]
    eventually(lambda: sum(map(is_open, flood)) == LARGE_HEADS)
    assert is_open(small)
    assert gate.ask(headers=[("X-Long", "x" * 16000)] * 4).status == 200


def test_streams_that_wait_for_their_clients_count_against_their_tenant():
    with started(**LIMITED) as gate:
        for _ in range(CAPACITY // 2):
            eventually(lambda: abandoned(gate), interval=0.01)  # its last reader may still count
        gate.engine.reset()
        assert gate.ask().error["code"] == "too_many_requests"
        assert_all_goes_on(gate)


def test_a_replica_counts_what_is_forwarded_to_it_by_tenant(held):
    small = {"limits.CONNECTIONS": 32}
    with (
        started("--max-tenant-requests", "8", limits=small) as holder,
        started(replica_of=holder) as other,
    ):
        acme, zephyr = (respond(holder, "one", key=key) for key in (ACME, ZEPHYR))
        for event in [abandoned(holder) for _ in range(8)]:
            assert held(other.send(headers=after(event))).getresponse().status == 200
        for _ in range(8):
            held(holder.send(b"", headers=[("Content-Length", 9)], key=ZEPHYR))
        eventually(lambda: fetch(other, acme).status == 503)
        assert fetch(other, zephyr, key=ZEPHYR).status == 200


def test_a_connection_is_closed_while_there_is_no_keyring_to_greet_it_with():
    def no_keyring():
        raise ConfigError("the keyring is damaged")

    async def greeting(port):
        async with listening("127.0.0.1", port, None, Pool(1), no_keyring):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                return await asyncio.wait_for(reader.read(), 30)

    gc.disable()  # or the collector would close it, sooner or later
    try:
        assert asyncio.run(greeting(free_port())) == b""
    finally:
        gc.enable()
