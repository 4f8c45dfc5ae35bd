import contextlib
import json
import socket
import time
import weakref
from types import SimpleNamespace

import pytest

from kvseal import Keyring
from kvseal.core.policy import Policy
from kvseal.gate.redaction import EventRedactor
from kvseal.gate.salting import Generation
from kvseal.gate.stored.recorder import ResponseRecorder
from kvseal.gate.stored.store import Record, ResponseStore
from tests.gate.rig import ACME, RESPONSES, ZEPHYR, started
from tests.gate.streaming import RESUMABLE
from tests.gate.test_resume import ENDINGS
from tests.support.processes import eventually

pytestmark = pytest.mark.engine

KIB, MIB = 2**10, 2**20
STORED = "kvseal_gate_stored_response_bytes"


def echo(exchange):
    asked = exchange.received.body
    output = [{"role": "assistant", "content": f"re: {asked['input'][-1]['content'][:9]}"}]
    response = {"id": asked["request_id"], "output": output}
    if not asked.get("stream"):
        return exchange.reply(200, json.dumps(response).encode())
    exchange.begin_stream()
    exchange.chunk(
        f"event: response.completed\ndata: {json.dumps({'response': response})}\n\n".encode()
    )
    return exchange.chunk(b"")


def ask(gate, text, previous=None, extra=None, **kwargs):
    gate.engine.answer = echo
    body = {"input": text, "previous_response_id": previous and previous["id"], **(extra or {})}
    return gate.ask(body, path=RESPONSES, **kwargs)


def respond(*args, **kwargs):
    reply = ask(*args, **kwargs)
    assert reply.status == 200
    document = json.loads(reply.body.rpartition(b"data: ")[2])
    return document.get("response", document)


def fetch(gate, response, method="GET", **kwargs):
    return gate.ask(b"", method=method, path=f"{RESPONSES}/{response['id']}", **kwargs)


def inputs(gate, response):
    """What the engine was given for a response."""
    [body] = (one.body for one in gate.engine.received if response["id"].encode() in one.raw)
    assert not body.keys() & {"previous_response_id", "store"}
    return [item["content"] for item in body["input"]]


@pytest.fixture(scope="module")
def storing():
    limits = {
        "limits.CONVERSATION_BYTES": 64 * KIB,
        "limits.TENANT_STORED_BYTES": 128 * KIB,
        "limits.ALL_STORED_BYTES": 160 * KIB,
    }
    with started(limits=limits) as rig:
        yield rig


@pytest.fixture
def gate(storing):
    """With a small store, which is empty at the start of each test."""
    storing.set_policy(enabled=False)
    storing.status()
    storing.set_policy()
    storing.engine.reset()
    return storing


@pytest.mark.parametrize(("stream", "headers"), [(False, []), (True, []), (True, RESUMABLE)])
def test_a_response_continues_its_whole_conversation(gate, stream, headers):
    last = None
    for text in ("one", [{"role": "user", "content": "twö\n"}], "three"):
        last = respond(gate, text, last, {"stream": stream}, headers=headers)
    assert inputs(gate, last) == ["one", "re: one", "twö\n", "re: twö\n", "three"]


def test_a_continued_conversation_keeps_the_phase_of_its_opening(gate):
    # Half of this epoch has passed, so other openings would fall in both of two buckets.
    gate.set_policy(epoch=2 * int(time.time()))
    first = respond(gate, "one")
    for number in range(20):
        respond(gate, str(number), first)
    assert len({received.body["cache_salt"] for received in gate.engine.received}) == 1


def test_a_templates_variable_is_held_to_the_length_of_the_stored_conversation(gate):
    long = respond(gate, [{"role": "user", "content": "a"}] * 1024)
    large = {"chat_template_kwargs": {"eos_token": "a" * 64 * KIB}}
    assert ask(gate, "two", respond(gate, "one"), large).status == 200
    assert "may repeat a variable" in ask(gate, "two", long, large).error["message"]


def test_its_owner_fetches_a_response_until_it_is_deleted(gate):
    first = respond(gate, "one")
    assert json.loads(fetch(gate, first).body) == first
    assert fetch(gate, first, method="PUT").status == 405
    assert json.loads(fetch(gate, first, method="DELETE").body)["deleted"]
    assert (fetch(gate, first).status, gate.metric(STORED)) == (404, 0)


@pytest.mark.parametrize(
    "other",
    [
        {"key": ZEPHYR},
        {"headers": [("X-Kvseal-Session", "1")]},
        {"headers": [("X-Kvseal-Agent", "a")]},
    ],
)
def test_to_any_other_boundary_a_response_is_one_that_never_was(gate, other):
    first = respond(gate, "one")
    replies = [
        fetch(gate, {"id": "resp_none"}),
        fetch(gate, first, **other),
        fetch(gate, first, method="DELETE", **other),
        ask(gate, "two", first, **other),
    ]
    assert {(reply.status, reply.body) for reply in replies} == {(404, replies[0].body)}
    assert (len(gate.engine.received), fetch(gate, first).status) == (1, 200)


def test_a_response_is_its_users_own_though_the_tenant_shares_its_cache(gateway):
    ada, bob = ([("X-Team", "acme"), ("X-User", user)] for user in ("ada", "bob"))
    first = respond(gateway, "one", headers=ada)
    assert [fetch(gateway, first, headers=user).status for user in (bob, ada)] == [404, 200]


def test_nothing_is_stored_if_the_client_or_the_switch_says_so(gate):
    respond(gate, "one", None, {"store": False})
    assert ask(gate, "one", None, {"store": "false"}).status == 400
    gate.set_policy(enabled=False)
    respond(gate, "one")
    assert gate.metric(STORED) == 0


@pytest.mark.parametrize("ending", ENDINGS)
def test_stored_responses_are_dropped_before_status_confirms(gate, ending):
    respond(gate, "one")
    assert gate.metric(STORED) > 0
    ENDINGS[ending](gate)
    assert gate.status()["staleRequests"] == gate.metric(STORED) == 0


def test_a_response_that_began_before_a_purge_is_not_stored_after_it(gate):
    def answer(exchange):
        gate.set_policy(generation=1)
        echo(exchange)

    gate.engine.answer = answer
    assert gate.ask({"input": "one"}, path=RESPONSES).status == 200
    assert gate.metric(STORED) == 0


@pytest.mark.parametrize(
    ("uses", "kept"),
    [([10], True), ([11], False), ([10, 20, 30], True), ([10, 20, 30, 31], False)],
)
def test_a_response_lasts_the_ttl_unused_and_two_epochs_however_it_is_used(uses, kept):
    ring, policy, now = Keyring.generate(), Policy(ttl=10, epoch=15), 0
    store = ResponseStore(
        SimpleNamespace(ring=lambda: ring, policy=lambda: policy), clock=lambda: now
    )
    record = Record(0, "", b"", b"")
    store.put("id", record, "owner", Generation.present("acme", ring, policy))
    found = []
    for moment in uses:
        now = moment
        found.append(store.get("id", "owner") is record)
    assert found == [True] * (len(uses) - 1) + [kept]


def test_an_idle_gate_drops_a_response_that_has_expired(gate):
    respond(gate, "one")
    assert gate.metric(STORED) > 0
    gate.set_policy(ttl=1)
    eventually(lambda: gate.metric(STORED) == 0)


def test_room_is_made_from_the_longest_unused_of_the_largest_tenant(gate):
    first, second = (respond(gate, "x" * 50 * KIB) for _ in range(2))
    fetch(gate, first)
    third, too_large = (respond(gate, "x" * size * KIB) for size in (50, 64))
    assert [fetch(gate, one).status for one in (second, too_large, first)] == [404, 404, 200]
    zephyr = respond(gate, "x" * 60 * KIB, key=ZEPHYR)
    assert [fetch(gate, one).status for one in (third, first)] == [404, 200]
    assert fetch(gate, zephyr, key=ZEPHYR).status == 200


@pytest.fixture(scope="module")
def tight():
    """Two replicas, on which a tenant may have one large conversation in flight but not two."""
    limits = {"limits.TENANT_BODIES_BYTES": 6 * MIB}
    with started(limits=limits) as holder, started(limits=limits, replica_of=holder) as other:
        yield holder, other


@pytest.mark.parametrize(("store", "status"), [(True, 429), (False, 200)])
def test_a_conversation_that_waits_to_be_stored_counts_as_in_flight(tight, store, status):
    gate, _ = tight
    release, text = gate.engine.hold_streams(), "x" * 4 * MIB
    body = {"input": text, "store": store}
    with contextlib.closing(gate.send(body, path=RESPONSES)) as connection:
        response = connection.getresponse()
        assert ask(gate, text).status == status
        release.set()
        response.read()
    assert ask(gate, text).status == 200


@pytest.mark.parametrize("replica", [0, 1])
def test_fetches_that_nobody_reads_count_as_in_flight(tight, replica):
    holder, gate = tight[0], tight[replica]

    def answer(exchange):
        response = {"id": exchange.received.body["request_id"], "output": [], "text": "x" * 3 * MIB}
        exchange.reply(200, json.dumps(response).encode())

    holder.engine.answer = answer
    response = json.loads(holder.ask({"input": "one"}, path=RESPONSES).body)
    asking = f"GET {RESPONSES}/{response['id']} HTTP/1.1\r\nHost: gate\r\nX-Api-Key: {ACME}\r\n\r\n"
    with socket.socket() as deaf:
        # Small segments, or the kernel would take the whole reply off the gate's hands.
        deaf.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, KIB)
        deaf.connect((gate.host, gate.port))
        deaf.sendall(asking.encode())
        assert deaf.recv(12) == b"HTTP/1.1 200"
        assert fetch(gate, response).status == 429
    eventually(lambda: json.loads(fetch(gate, response).body) == response)


def test_a_finished_stream_lets_go_of_its_conversation():
    def keep(response):
        kept.append(response)

    kept, alive = [], weakref.ref(keep)
    recorder = ResponseRecorder(EventRedactor("0123"), keep, events=True)
    del keep
    recorder.feed(b'event: response.completed\ndata: {"response": 1}\n\n')
    assert (kept, alive()) == ([1], None)
