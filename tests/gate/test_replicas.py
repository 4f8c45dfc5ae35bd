import contextlib
import json
import select
import socket
import socketserver
import ssl
import threading
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from http.server import HTTPServer

import pytest

from kvseal import Keyring
from kvseal.gate.replica_tls import ReplicaTls
from kvseal.gate.screening.routes import STORED
from tests.gate.rig import ACME, RESPONSES, ZEPHYR, finish, started
from tests.gate.stand_in import Exchange
from tests.gate.streaming import RESUMABLE, after, numbered, numbers, read_events
from tests.gate.test_resume import ANOTHERS, GONE, abandoned, feed, refusal
from tests.gate.test_stored import fetch, inputs, respond
from tests.gate.test_tls import issue
from tests.support.processes import eventually

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two replicas with one keyring and one certificate."""
    folder = tmp_path_factory.mktemp("tls")
    trust = issue(folder)
    with started("--tls", folder) as holder:
        holder.tls = trust
        with started("--tls", folder, replica_of=holder) as other:
            yield holder, other


def test_another_replica_forwards_a_resume_to_the_one_that_holds_the_stream(pair):
    holder, other = pair
    engine = feed(holder, *numbered(4))
    seen = read_events(holder.send(headers=RESUMABLE), 1)
    for replica in (other, holder, other):
        seen += read_events(replica.send(headers=after(seen[-1])), 1)
    engine.put(*numbered(1, first=5))
    engine.put(b"")
    seen += read_events(other.send(headers=after(seen[-1])))
    assert numbers(seen) == [1, 2, 3, 4, 5]
    assert not other.engine.received
    assert refusal(other, seen[0]) == (409, "binder_superseded")


def test_another_replica_checks_the_caller_before_it_forwards(pair):
    holder, other = pair
    assert refusal(other, abandoned(holder), key=ZEPHYR) == ANOTHERS


def test_a_stored_response_is_continued_fetched_and_deleted_through_any_replica(pair):
    holder, other = pair
    first = respond(holder, "one")
    assert inputs(other, respond(other, "two", first)) == ["one", "re: one", "two"]
    assert fetch(other, first, key=ZEPHYR).status == 404
    assert json.loads(fetch(other, first).body) == first
    assert fetch(other, first, method="DELETE").status == 200
    assert fetch(holder, first).status == 404


def test_a_replica_that_has_heard_of_a_purge_takes_nothing_from_one_that_has_not(pair):
    holder, other = pair
    first = respond(holder, "one")
    other.set_policy(generation=1)
    statuses = [fetch(replica, first).status for replica in pair]
    other.set_policy()
    assert statuses == [200, 404]


def test_a_client_cannot_vouch_for_itself_on_the_clients_port(pair):
    holder, _ = pair
    first, owner = respond(holder, "one"), [("X-Kvseal-Owner", holder.digest("acme"))]
    assert [fetch(holder, first, key=k, headers=owner).status for k in (ZEPHYR, None)] == [404, 401]
    assert refusal(holder, abandoned(holder), key=None)[0] == 401


def as_replica(holder, response, tls):
    """Ask the replicas' port for a stored response. None if the connection is turned down."""
    address = holder.host, holder.replica_port
    connection = HTTPSConnection(*address, context=tls) if tls else HTTPConnection(*address)
    with contextlib.closing(connection), contextlib.suppress(OSError, HTTPException):
        owner = {"X-Kvseal-Owner": holder.digest("acme")}
        connection.request("GET", f"{RESPONSES}/{response['id']}", headers=owner)
        return finish(connection)
    return None


def credulous(context):
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def holding(ring):
    return ReplicaTls(lambda: ring, "127.0.0.1")


def test_only_a_holder_of_the_present_keyring_gets_in_at_the_replicas_port(own_gate):
    first, replica = respond(own_gate, "one"), holding(own_gate.ring.rotated()).client()
    assert b"re: one" in as_replica(own_gate, first, replica).body
    anothers, keyless = (
        holding(Keyring.generate()).client(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    for tls in (None, credulous(keyless), credulous(anothers)):
        assert as_replica(own_gate, first, tls) is None
    assert as_replica(own_gate, first, replica).headers["Connection"] == "close"
    own_gate.replace_ring()
    assert as_replica(own_gate, first, credulous(replica)) is None
    assert as_replica(own_gate, first, holding(own_gate.ring).client()).status == 404


@contextlib.contextmanager
def tapped(port):
    """A port that passes connections on to `port`, and all that crossed in each direction."""
    asked, answered = bytearray(), bytearray()

    class Tap(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(OSError):
                ways = {self.request: (far, asked), far: (self.request, answered)}
                while data := (near := select.select(list(ways), [], [])[0][0]).recv(2**16):
                    ways[near][1].extend(data)
                    ways[near][0].sendall(data)

    with socketserver.TCPServer(("127.0.0.2", port), Tap) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield asked, answered
        server.shutdown()


def test_the_wire_between_replicas_shows_nothing_and_cannot_be_replayed(gate):
    # The holder gives out an address at which the tap listens.
    with started(replica_of=gate, env={"KVSEAL_POD_IP": "127.0.0.2"}) as holder:
        first = respond(holder, "swordfish")
        with tapped(holder.replica_port) as (asked, answered):
            assert b"swordfish" in fetch(gate, first).body
        for told in (b"swordfish", first["id"].encode(), holder.digest("acme").encode()):
            assert told not in asked + answered
        assert len(asked) > len(first["id"])
        with holder.connect(asked, holder.replica_port) as replay, contextlib.suppress(OSError):
            while replay.recv(2**16):
                pass
        served = {"route": STORED, "status": "200", "outcome": "relayed"}
        assert holder.metric("kvseal_gate_requests_total", **served) == 1
        # The control: the same tap sees everything on a port with no TLS.
        with tapped(holder.port) as (_, answered):
            holder.host = "127.0.0.2"
            fetch(holder, first)
        assert b"swordfish" in answered


def test_a_draining_replica_waits_for_its_stream_to_be_resumed_through_another(gate):
    with started(replica_of=gate) as holder:
        engine = feed(holder, *numbered(2))
        [first] = read_events(holder.send(headers=RESUMABLE), 1)
        holder.process.terminate()
        eventually(lambda: holder.ask(key=None).error["code"] == "draining")
        engine.put(b"")
        assert numbers(read_events(gate.send(headers=after(first)))) == [2]
        assert holder.process.wait(20) == 0


def test_a_draining_replica_whose_keys_may_be_stale_vouches_for_nobody(gate):
    stored, event = respond(gate, "one"), abandoned(gate)
    with started(replica_of=gate) as stopping:
        assert fetch(stopping, stored, headers=after(event)).status == 200
        abandoned(stopping)
        stopping.process.terminate()
        eventually(lambda: stopping.ask(key=None).error["code"] == "draining")
        assert fetch(stopping, stored, headers=after(event)).status == 503
        assert refusal(stopping, event) == (503, "draining")
        stopping.process.kill()


@contextlib.contextmanager
def stranger_at(port, tls):
    with HTTPServer(("127.0.0.1", port), Exchange) as server:
        tls.verify_mode = ssl.CERT_NONE
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.received = []
        server.answer = lambda exchange: exchange.reply(200, b"data: forged\n\n")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_whoever_gets_a_dead_replicas_address_is_told_nothing_and_not_believed(gate):
    with started(replica_of=gate) as holder:
        event = abandoned(holder)
    assert refusal(gate, event) == GONE
    elsewhere = ReplicaTls(lambda: gate.ring, "127.0.0.2")
    for tls in (holding(Keyring.generate()).server(), elsewhere.server()):
        with stranger_at(holder.replica_port, tls) as stranger:
            assert refusal(gate, event) == GONE
        assert not stranger.received
    # The control: a true replica is believed. Even it is not given the client's key.
    with stranger_at(holder.replica_port, holding(gate.ring).server()) as replica:
        assert gate.ask(headers=after(event)).body == b"data: forged\n\n"
    [asked] = replica.received
    assert (ACME in str(asked.headers), asked.raw) == (False, b"")
