import asyncio
import contextlib
import http.client
import json
import socket
import time

import pytest
from aiohttp import web

from kvseal.core.policy import TenantPolicy
from kvseal.gate.ports.connection import Connection
from kvseal.gate.ports.pool import Pool
from tests.gate.rig import ACME, COMPLETIONS, POSTED, WHOLE, ZEPHYR, finish, started
from tests.support.processes import eventually

pytestmark = pytest.mark.engine

MIB = 2**20
LONG = b"X-Long: %s\r\n" % (b"x" * 16000)


@pytest.fixture(scope="module")
def strict():
    limits = {
        "limits.TENANT_BODIES_BYTES": 2 * MIB,
        "limits.ALL_BODIES_BYTES": 2 * MIB,
        "limits.ASSURED_BODIES_BYTES": MIB,
    }
    with started("--max-tenant-requests", "2", limits=limits) as rig:
        yield rig


@pytest.fixture(scope="module")
def impatient():
    with started(limits={"limits.UNREAD_SECONDS": 1, "limits.BODY_PAUSE_SECONDS": 0.5}) as rig:
        yield rig


def prompt(size):
    return json.dumps({"prompt": "x" * (size - 14)}).encode()


def test_a_tenant_at_its_limit_gets_a_429_and_the_others_are_served(strict):
    release = strict.engine.hold_streams()
    with contextlib.closing(strict.send()) as one, contextlib.closing(strict.send()) as two:
        streams = [one.getresponse(), two.getresponse()]
        reply = strict.ask()
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        assert "2 requests in flight" in reply.error["message"]
        strict.engine.reset()
        assert strict.ask(key=ZEPHYR).status == 200
        release.set()
        assert all(stream.read() for stream in streams)
    eventually(lambda: strict.ask().status == 200)


def test_the_policys_caps_apply_at_once_and_a_tenants_own_comes_first(gate):
    def statuses():
        return [gate.ask(key=key).status for key in (ACME, ZEPHYR)]

    usual, release = gate.engine.answer, gate.engine.hold_streams()
    with contextlib.closing(gate.send()) as one, contextlib.closing(gate.send(key=ZEPHYR)) as two:
        streams = [one.getresponse(), two.getresponse()]
        gate.engine.answer = usual
        assert statuses() == [200, 200]
        gate.set_policy(tenants={"acme": TenantPolicy(max_requests=1)})
        assert statuses() == [429, 200]
        assert gate.ask().headers["Retry-After"] == "1"
        gate.set_policy(max_tenant_requests=1, tenants={"acme": TenantPolicy(max_requests=9)})
        assert statuses() == [200, 429]
        release.set()
        assert all(stream.read().endswith(b"[DONE]\n\n") for stream in streams)


def test_a_cap_that_the_policy_raises_brings_the_connections_for_it():
    with started("--max-tenant-requests", "1", limits={"limits.CONNECTIONS": 4}) as gate:
        gate.set_policy(tenants={"acme": TenantPolicy(max_requests=6)})
        release = gate.engine.hold_streams()

        def six_streams_run():
            with contextlib.ExitStack() as stack:
                connections = (
                    stack.enter_context(contextlib.closing(gate.send())) for _ in range(6)
                )
                return all(
                    stack.enter_context(one.getresponse()).status == 200 for one in connections
                )

        eventually(six_streams_run)
        release.set()


@pytest.mark.parametrize("damage", [b"zz\r\n", b"2\r\nlonger\r\n", b"0\r\nno colon\r\n\r\n"])
def test_a_damaged_later_chunk_is_a_400(gate, damage):
    with gate.connect(
        POSTED + b"Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n1\r\n{\r\n"
    ) as sock:
        assert sock.recv(100).startswith(b"HTTP/1.1 100")
        sock.sendall(damage)
        assert reply_on(sock) == (400, "invalid_json")


def test_bodies_in_flight_are_capped_but_a_full_gate_still_takes_anothers_small_one(strict):
    strict.engine.reset()
    usual, strict.engine.answer = strict.engine.answer, lambda exchange: exchange.wait_for_hangup()
    with contextlib.closing(strict.send(prompt(2 * MIB), path=COMPLETIONS)):
        eventually(lambda: strict.engine.received)
        strict.engine.answer = usual
        assert strict.ask().error["code"] == "too_many_requests"
        large = strict.ask(prompt(MIB + 1), path=COMPLETIONS, key=ZEPHYR)
        assert (large.status, large.error["code"]) == (503, "gate_full")
        assert strict.ask(key=ZEPHYR).status == 200
    eventually(lambda: strict.ask(prompt(2 * MIB), path=COMPLETIONS).status == 200)


def test_headers_are_capped_in_size_and_in_number(gate):
    assert gate.ask(headers=[("X-Long", "x" * 16000)]).status == 200
    long = gate.ask(headers=[("X-Long", "x" * 17000)])
    assert (long.status, b"more than 16384 bytes" in long.body) == (400, True)
    many = gate.ask(headers=[(f"X-{number}", "x") for number in range(129)])
    assert (many.status, b"Too many headers" in many.body) == (400, True)


@pytest.mark.parametrize("before", [b"", b"\r\n\r\n"])
def test_headers_are_capped_in_sum(gate, before):
    head = before + b"GET /v1/models HTTP/1.1\r\nHost: gate\r\n"
    head += b"X-Long: %s\r\n" % (b"x" * 16000) * 5
    assert gate.ask(headers=[("X-Long", "x" * 16000)] * 4).status == 200
    assert raw_refusal(gate, head[: 64 * 2**10]) == (431, "head_too_large")


def test_the_end_of_the_headers_is_seen_wherever_the_packets_divide_it(gate):
    body = json.dumps({"prompt": "x" * 100_000}).encode()
    lines = [f"POST {COMPLETIONS} HTTP/1.1", "Host: gate", f"Authorization: Bearer {ACME}"]
    lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
    with socket.create_connection((gate.host, gate.port), timeout=30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for piece in ("\r\n".join(lines).encode(), b"\r", b"\n", b"\r", b"\n", body):
            connection.sendall(piece)
            time.sleep(0.02)
        assert connection.recv(12) == b"HTTP/1.1 200"


def reply_on(sock):
    with http.client.HTTPResponse(sock) as response:
        response.begin()
        return response.status, json.load(response).get("error", {}).get("code")


def raw_refusal(gate, sent, *, before=()):
    with gate.connect() as sock:
        for request in before:
            sock.sendall(request)
            assert reply_on(sock) == (200, None)
        sock.sendall(sent)
        return reply_on(sock)


def test_every_request_on_a_connection_has_the_first_ones_limits(gate):
    large = POSTED + LONG * 4 + b"Content-Length: 70014\r\n\r\n" + prompt(70014)
    chunked = POSTED + b"Transfer-Encoding: chunked\r\n\r\n10\r\n%s\r\n0\r\n\r\n" % prompt(16)
    unfinished = (POSTED + LONG * 5)[: 64 * 2**10]
    assert raw_refusal(gate, unfinished, before=[large, chunked, large]) == (431, "head_too_large")


@pytest.mark.parametrize(
    "flood",
    [
        WHOLE + POSTED + LONG * 120,
        WHOLE + (POSTED + LONG * 3 + b"\r\n") * 30,
        POSTED + b"Transfer-Encoding: chunked\r\n\r\n0\r\n" + LONG * 120,
    ],
    ids=["pipelined", "queued", "trailers"],
)
def test_headers_are_capped_wherever_else_they_can_be_sent(gate, flood):
    gate.engine.answer = lambda exchange: exchange.wait_for_hangup()
    with gate.connect() as sock, contextlib.suppress(ConnectionError):
        sock.sendall(flood)
        assert sock.recv(12) in (b"", b"HTTP/1.1 431")


def test_pipelined_requests_are_answered_in_turn(gate):
    with gate.connect(WHOLE * 3) as sock:
        received = b""
        while received.count(b"HTTP/1.1 200") < 3:
            received += (more := sock.recv(4096))
            assert more


@pytest.mark.parametrize(
    ("pieces", "statuses"),
    [
        ([b""], [408]),
        ([POSTED], [408]),
        ([WHOLE, WHOLE * 2, WHOLE, POSTED], [200, 200, 200, 200, 408]),
    ],
    ids=["nothing", "a first request", "a later one"],
)
def test_a_head_that_is_not_finished_in_time_gets_a_408(pieces, statuses):
    async def answer(_):
        return web.Response()

    async def exchange():
        loop, pool, received, sent = asyncio.get_running_loop(), Pool(1), b"", 0
        pool.add(connection := Connection(web.Server(answer), pool, ours), "here")
        await loop.connect_accepted_socket(lambda: connection, ours)
        for piece in pieces:
            connection.data_received(piece)
            sent += piece.count(WHOLE)
            while received.count(b"HTTP/1.1") < sent:
                received += await loop.sock_recv(theirs, 4096)
            connection.end_if_stalled(time.monotonic() + 3600)
        received += await loop.sock_recv(theirs, 4096)
        return [int(reply[:3]) for reply in received.split(b"HTTP/1.1 ")[1:]]

    ours, theirs = socket.socketpair()
    with theirs:
        theirs.setblocking(False)
        assert asyncio.run(asyncio.wait_for(exchange(), 30)) == statuses


def test_a_body_that_stalls_gets_a_408(impatient):
    reply = finish(impatient.send(b"{", headers=[("Content-Length", 100)]))
    assert (reply.status, reply.error["code"]) == (408, "body_stalled")


def test_a_body_that_trickles_gets_a_408_though_it_never_pauses(impatient):
    connection = impatient.send(b"{", headers=[("Content-Length", 10**6)])

    def answered():
        connection.send(b" ")
        return connection.sock.recv(1, socket.MSG_PEEK)

    connection.sock.settimeout(0.05)
    eventually(answered, interval=0)
    connection.sock.settimeout(30)
    assert finish(connection).status == 408


def test_a_client_that_stops_reading_is_cut_off_and_its_request_aborted(impatient):
    def endless(exchange):
        exchange.begin_stream()
        with contextlib.suppress(OSError):
            while True:
                exchange.chunk(b"data: %s\n\n" % (b"x" * 2**16))
        impatient.engine.hung_up.set()

    impatient.engine.answer = endless
    with contextlib.closing(impatient.send()):
        assert impatient.engine.hung_up.wait(30)


def test_a_client_without_an_identity_does_not_keep_its_connection(gate):
    assert gate.ask(key="wrong").headers["Connection"] == "close"
    assert gate.ask().headers["Connection"] is None
