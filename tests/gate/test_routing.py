"""Four real gates that route. A test that needs another starts it on the spare port."""

import base64
import contextlib
import hashlib
import http.client
import itertools
import json
import os
import re
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from benchmarks.probe_servers import sized
from kvseal import Keyring
from kvseal.core.boundary import Boundary, Provenance
from kvseal.core.policy import TenantPolicy
from kvseal.core.salt import Salt
from kvseal.gate import callers
from kvseal.gate.identity import Identity
from kvseal.gate.replica_tls import ReplicaTls
from kvseal.gate.routing.offer import Claim, Offer
from kvseal.gate.routing.offer import fleet_of as fleet_name
from kvseal.gate.salting import Caller
from kvseal.probe import client
from kvseal.probe.experiment import probe
from kvseal.probe.target import Address, Target, credentials
from tests.gate.fleet import Fleet, chat, fleet_of, read_until, scripted_sibling
from tests.gate.rig import ACME, CHAT, COMPLETIONS, HELLO, MESSAGES, STAMPS, ZEPHYR, finish
from tests.gate.stand_in import ANSWER, USED
from tests.gate.streaming import RESUMABLE, after, events_of, numbered, numbers, read_events
from tests.gate.test_identity_file import write
from tests.gate.test_replicas import credulous
from tests.gate.test_resume import feed
from tests.gate.test_stored import echo, fetch, inputs, respond
from tests.gate.test_tokens import FLAGS, NEW, OLD, key_set, token
from tests.support.processes import eventually, free_port

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("routing")]

HOPS, PLACED = "kvseal_gate_hops_total", "kvseal_gate_placements_total"
ACCEPTED = b"HTTP/1.1 100 Continue\r\nX-Kvseal-Load: 1\r\n\r\n"
FLEET = {"X-Kvseal-Fleet": fleet_name(Provenance(**STAMPS))}


@pytest.fixture(scope="module")
def shared_fleet():
    with fleet_of(4) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    shared_fleet.reset()
    return shared_fleet


@pytest.fixture
def entry(fleet):
    return fleet.gates[0]


@pytest.fixture
def home(fleet):
    return fleet.gates[1]


@contextlib.contextmanager
def held_streams(fleet):
    """Gives a function that opens a stream, which stays in flight until the block ends."""
    releases = [gate.engine.hold_streams() for gate in fleet.gates]
    with contextlib.ExitStack() as stack:

        def hold(gate, body, **kwargs):
            connection = stack.enter_context(contextlib.closing(gate.send(body, **kwargs)))
            return stack.enter_context(connection.getresponse())

        try:
            yield hold
        finally:
            for release in releases:
                release.set()


def in_flight_at(gate):
    return json.loads(gate.admin("/usage").body)["inFlight"]


def digest_at(gate):
    salt = gate.engine.received[-1].body["cache_salt"]
    return Salt.verify(salt, gate.ring, STAMPS["revision"]).boundary_digest


# Placement


def test_each_turn_of_a_conversation_reaches_one_replica_through_any_gate(fleet):
    homes = set()
    for number in range(16):
        turns = [chat(f"chat {number}", *["yes", "and?"] * turn) for turn in range(4)]
        [served] = {fleet.server_of(*pair) for pair in zip(fleet.gates, turns, strict=True)}
        homes.add(served)
    assert len(homes) > 1


def test_a_tenants_prompt_follows_anothers_only_by_chance(fleet, entry):
    def followed(key):
        prompts = [chat(f"a secret, number {number}") for number in range(40)]
        places = [(fleet.server_of(entry, p), fleet.server_of(entry, p, key=key)) for p in prompts]
        return sum(first == second for first, second in places)

    # Chance is 10 of 40, and gives over 26 less than once in ten million runs.
    assert followed(ZEPHYR) <= 26
    # The control: with no boundary between them, as under a router that reads only the text.
    assert followed(ACME) == 40


def test_what_another_tenant_has_sent_changes_no_placement(fleet, entry):
    prompts = [chat(f"a guess, number {number}") for number in range(12)]
    before = [fleet.server_of(entry, prompt, key=ZEPHYR) for prompt in prompts]
    with held_streams(fleet) as hold:
        hold(entry, prompts[0])
        for gate in fleet.gates:
            gate.engine.reset()
        for prompt in prompts:
            fleet.server_of(entry, prompt)
        assert [fleet.server_of(entry, prompt, key=ZEPHYR) for prompt in prompts] == before


def test_completions_with_one_preamble_spill_over_and_leave_others_their_homes(fleet, entry):
    with held_streams(fleet) as hold:
        for number in range(24):
            body = {"prompt": f"{'preamble ' * 100}{number}"}
            assert hold(fleet.gates[number % 4], body, path=COMPLETIONS).status == 200
        counts = fleet.counts()
        assert max(counts) <= 10  # 1.25 times the mean, plus 2
        fleet.hear_of(24)
        busiest = fleet.gates[counts.index(max(counts))]
        hold(entry, fleet.at_home_on(busiest))
        assert len(busiest.engine.received) == max(counts) + 1


def test_a_request_that_may_not_cache_stays_where_it_came_until_that_is_full(fleet, entry):
    for gate in fleet.gates:
        gate.set_policy(enabled=False)
    assert [fleet.server_of(gate, HELLO) for gate in fleet.gates] == [0, 1, 2, 3]
    fleet.hear_of(0)
    with held_streams(fleet) as hold:
        for _ in range(16):
            hold(entry, HELLO)
        assert max(fleet.counts()) <= 1 + 7


@pytest.mark.parametrize("verdict", ["isolated", pytest.param("leaking", marks=pytest.mark.wide)])
def test_the_probe_finds_the_fleets_size_and_gives_the_right_verdict(fleet, monkeypatch, verdict):
    """The engines take no real time, and report no hits. Those that leak ignore the salt."""
    now, senders = [0.0], defaultdict(set)

    def answer(exchange):
        body = exchange.received.body
        prefix, salt = body["messages"][0]["content"], body["cache_salt"]
        here = senders[exchange.server, prefix]
        now[0] += 0.025 if salt in here or (here and verdict == "leaking") else 0.1
        here.add(salt)
        exchange.reply(200, json.dumps(ANSWER).encode())

    for gate in fleet.gates:
        gate.engine.answer = answer
    clock = SimpleNamespace(perf_counter=lambda: now[0], sleep=lambda _: None)
    monkeypatch.setattr(client, "time", clock)
    keys = {"a": credentials("a", ACME, []), "b": credentials("b", ZEPHYR, [])}
    target = Target(Address.parse(f"http://127.0.0.1:{fleet.gates[0].port}"), keys)
    asking = client.Client(target, "chat", None, 60, 0, "smol")
    # Each round leaks with a chance of two in three, so under 5 of 24 is once in a million runs.
    plan = sized(rounds=24 if verdict == "leaking" else 6, alpha=0.05)
    result = probe(asking, plan, say=lambda _: None)
    assert (result.plan.replicas, result.findings.verdict) == (4, verdict)
    # A prefix has one home for each tenant, so only a detour takes it to a third replica.
    assert max(Counter(prefix for _, prefix in senders).values()) > 2


def test_requests_that_are_no_work_for_the_engine_keep_nobody_off_a_replica(fleet, entry, home):
    home.engine.answer = lambda exchange: exchange.wait_for_hangup()
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(contextlib.closing(home.send(b"", method="GET", path="/v1/models")))
        eventually(lambda: len(home.engine.received) == 12)
        home.engine.reset()
        assert fleet.server_of(entry, fleet.at_home_on(home)) == 1


def test_a_purge_moves_no_conversation(fleet, entry, home):
    for gate in fleet.gates:
        gate.set_policy(generation=7)
    assert fleet.server_of(entry, fleet.at_home_on(home)) == 1


# What crosses the hop


def test_the_serving_gate_makes_the_salt_that_it_would_for_its_own_client(fleet, entry):
    narrowed = [("X-Kvseal-Session", "s\xe9ance"), ("X-Kvseal-Agent", 'a"b')]
    digests = []
    for gate in fleet.gates:
        served = fleet.server_of(gate, chat("x", cache_salt="mine"), headers=narrowed)
        digests.append(digest_at(fleet.gates[served]))
    assert len(set(digests)) == 1
    assert digest_at(fleet.gates[fleet.server_of(entry, chat("x"))]) == entry.digest("acme")
    assert digests[0] != entry.digest("acme")


def test_a_caller_whose_names_do_not_fit_in_an_offer_is_served_where_it_came(fleet):
    names = [(header, "\xe9" * 1024) for header in ("X-Kvseal-Session", "X-Kvseal-Agent")]
    assert [fleet.server_of(gate, HELLO, headers=names) for gate in fleet.gates] == [0, 1, 2, 3]


def test_the_serving_gate_applies_its_own_policy(fleet, entry, home):
    body = fleet.at_home_on(home)
    home.set_policy(generation=3)
    entry.ask(body)
    salt = home.engine.received[-1].body["cache_salt"]
    assert Salt.verify(salt, home.ring, STAMPS["revision"]).generation == 3
    home.set_policy(enabled=False)
    assert fleet.server_of(entry, body) == 1
    assert digest_at(home) != home.digest("acme")


def test_a_request_has_one_line_and_is_counted_once_where_it_ran(fleet, entry, home):
    def counted():
        labels = {"route": MESSAGES, "status": "200", "outcome": "relayed"}
        return fleet.total("kvseal_gate_requests_total", **labels)

    before = counted()
    home.engine.usage = entry.engine.usage = USED
    trace = f"00-{'1' * 32}-{'2' * 16}-01"
    headers = [("X-Request-Id", "once-only"), ("traceparent", trace)]
    reply = entry.ask(fleet.at_home_on(home, max_tokens=1), path=MESSAGES, headers=headers)
    assert (reply.status, reply.headers["X-Request-Id"]) == (200, "once-only")
    assert home.engine.received[-1].headers["traceparent"] == trace
    [line] = eventually(lambda: home.access_lines("once-only"))
    assert (line["promptTokens"], line["traceId"]) == (100, "1" * 32)
    assert not entry.access_lines("once-only")
    assert not any(name.startswith("X-Kvseal-L") for name in reply.headers)
    assert counted() == before + 1


def test_a_request_is_in_flight_only_where_it_runs(fleet, entry, home):
    with held_streams(fleet) as hold:
        hold(entry, fleet.at_home_on(home))
        counted = "kvseal_gate_requests_in_flight"
        eventually(lambda: [gate.metric(counted) for gate in (entry, home)] == [0, 1])
        assert [len(in_flight_at(gate)) for gate in (entry, home)] == [0, 1]


def test_a_large_body_and_an_engines_error_cross_whole(fleet, entry, home):
    body = fleet.at_home_on(home)
    body["messages"].append({"role": "assistant", "content": "long " * 200_000})
    home.engine.answer = lambda exchange: exchange.reply(503, b'{"error": "the queue is full"}')
    reply = entry.ask(body)
    assert (reply.status, reply.body) == (503, b'{"error": "the queue is full"}')
    assert fleet.counts() == [0, 1, 0, 0]
    assert home.engine.received[0].body["messages"] == body["messages"]


def test_a_clients_disconnect_crosses_the_hop(fleet, entry, home):
    def one_event_then_wait(exchange):
        exchange.begin_stream()
        exchange.chunk(*numbered(1))
        exchange.wait_for_hangup()

    home.engine.answer = lambda exchange: exchange.wait_for_hangup()
    with contextlib.closing(entry.send(fleet.at_home_on(home))):
        eventually(lambda: home.engine.received)
    assert home.engine.hung_up.wait(30)
    home.engine.hung_up.clear()
    home.engine.answer = one_event_then_wait
    read_events(entry.send(fleet.at_home_on(home)), 1)
    assert home.engine.hung_up.wait(30)
    assert fleet.counts() == [0, 2, 0, 0]


def test_a_stream_that_breaks_off_does_not_pass_for_a_whole_one(fleet, entry, home):
    feed(home, *numbered(1)).put(None)
    with pytest.raises(http.client.IncompleteRead):
        entry.ask(fleet.at_home_on(home))
    assert fleet.counts() == [0, 1, 0, 0]


def test_a_stream_that_was_passed_on_is_resumed_through_any_gate(fleet, entry, home):
    engine = feed(home, *numbered(4))
    seen = read_events(entry.send(fleet.at_home_on(home), headers=RESUMABLE), 1)
    for gate in fleet.gates[:3]:
        seen += read_events(gate.send(headers=after(seen[-1])), 1)
    engine.put(b"")
    assert numbers(seen) == [1, 2, 3, 4]
    assert fleet.counts() == [0, 1, 0, 0]


def test_a_stored_conversation_goes_on_where_its_last_turn_ran(fleet, entry):
    for gate in fleet.gates:
        gate.engine.answer = echo
    last = None
    for number, gate in enumerate(fleet.gates * 2):
        last = respond(gate, f"turn {number}", last)
    assert sorted(fleet.counts()) == [0, 0, 0, 8]
    assert len(inputs(fleet.gates[fleet.counts().index(8)], last)) == 15
    assert [fetch(entry, last, key=key).status for key in (ACME, ZEPHYR)] == [200, 404]


# Identity


@contextlib.contextmanager
def revoked(gate):
    (gate.keys / "acme").write_text("sk-Another81vN3xT0pL4d")
    try:
        yield
    finally:
        (gate.keys / "acme").write_text(ACME)
        eventually(lambda: gate.ask(b"", method="GET", path="/v1/models").status == 200)


def test_a_gate_runs_nothing_for_a_key_or_a_tenant_that_its_own_files_refuse(fleet, entry, home):
    body = fleet.at_home_on(home, fleet.gates[2])
    home.set_policy(tenants={"acme": TenantPolicy(blocked=True)})
    assert (entry.ask(body).status, fleet.counts()) == (403, [0, 0, 0, 0])
    home.set_policy()
    with revoked(home):  # or so new that it has yet to hear of it
        assert fleet.server_of(entry, body) == 2
    assert fleet.server_of(entry, body) == 1


def test_a_key_that_is_revoked_during_the_upload_is_not_vouched_for(fleet, entry, home):
    send_the_rest = entry.begin_upload(fleet.at_home_on(home))
    with revoked(entry):
        time.sleep(callers.FRESH_SECONDS)
        assert send_the_rest().status == 401
        assert fleet.counts() == [0, 0, 0, 0]


@pytest.mark.parametrize("end", [0, 1], ids=["at the entry", "at the home"])
def test_a_key_revoked_at_either_end_stops_its_request_which_runs_nowhere_else(fleet, home, end):
    home.engine.answer = lambda exchange: exchange.wait_for_hangup()
    connection = fleet.gates[0].send(fleet.at_home_on(home))
    eventually(lambda: home.engine.received)
    with revoked(fleet.gates[end]):
        reply = finish(connection)
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert home.engine.hung_up.wait(30)
        assert fleet.counts() == [0, 1, 0, 0]
        home.engine.reset()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two gates, each with a folder of its own for its identity settings and their keys."""
    pair = Fleet([free_port(), free_port()])
    with contextlib.ExitStack() as stack:
        for _ in pair.ports:
            folder = tmp_path_factory.mktemp("identity")
            write(folder / "settings", "--api-keys", tmp_path_factory.mktemp("nobody"))
            joining = pair.joined(
                identity=["--identity-file", "settings"], under=["env", f"--chdir={folder}"]
            )
            stack.enter_context(joining).identity_folder = folder
        yield pair


GATEWAY = ["--gateway-keys", "keys", "--tenant-header", "X-Team"]
TOKENS = [*FLAGS, "--jwks-file", "keys"]


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        (ACME, (GATEWAY, ACME.encode()), (GATEWAY, ZEPHYR.encode())),
        (token(), (TOKENS, key_set(old=OLD)), (TOKENS, key_set(old=NEW))),
        (token(), (TOKENS, key_set(old=OLD)), ([*TOKENS, "--jwt-audience=x"], key_set(old=OLD))),
    ],
    ids=["a gateway's key", "an issuer's key", "the settings"],
)
def test_a_gate_whose_files_are_stale_starts_no_work_on_one_that_has_dropped(
    pair, key, before, after
):
    def give(gate, flags, keys):
        (gate.identity_folder / "draft").write_bytes(keys)
        (gate.identity_folder / "draft").replace(gate.identity_folder / "keys")
        write(gate.identity_folder / "settings", *flags)

    def servers():
        asking = {"key": key, "headers": [("X-Team", "acme")]}
        return {pair.server_of(stale, chat(f"number {n}"), **asking) for n in range(24)}

    stale, current = pair.gates
    for gate in pair.gates:
        give(gate, *before)
    eventually(lambda: servers() == {0, 1})
    give(current, *after)
    assert servers() == {0}


def offer_of(tenant, **more):
    identity = Identity(tenant, key_digest=hashlib.sha256(ACME.encode()).digest())
    text = Offer(Caller(identity, Boundary(tenant=tenant, **STAMPS)), Claim()).dumps()
    document = json.loads(base64.b64decode(text))
    document["identity"] |= more
    text = base64.b64encode(json.dumps(document).encode()).decode()
    return FLEET | {"X-Kvseal-Offer": text, "Content-Type": "application/json"}


def test_a_client_cannot_make_an_offer(fleet, entry):
    forged = list(offer_of("acme").items())
    assert entry.ask(key=None, headers=forged).status == 401
    served = fleet.gates[fleet.server_of(entry, HELLO, key=ZEPHYR, headers=forged)]
    assert digest_at(served) == entry.digest("zephyr")


def as_sibling(gate, ring):
    tls = credulous(ReplicaTls(lambda: ring, "127.0.0.1").client())
    connection = http.client.HTTPSConnection(gate.host, gate.replica_port, context=tls)
    return contextlib.closing(connection)


def offer(connection, headers):
    connection.request("POST", CHAT, json.dumps(HELLO), headers)
    with connection.getresponse() as response:
        response.read()
        return response.headers.get("X-Kvseal-Declined", response.status)


def test_an_offer_of_another_revision_or_a_newer_form_is_declined(fleet, home):
    with as_sibling(home, home.ring) as sibling:
        assert offer(sibling, offer_of("acme") | {"X-Kvseal-Fleet": "0"}) == "another_fleet"
        assert offer(sibling, offer_of("acme", only_if="new")) == "offer_unread"
        assert offer(sibling, offer_of("zephyr")) == "invalid_api_key"
        assert not home.engine.received
        assert offer(sibling, offer_of("acme")) == 200


def test_an_open_connection_does_not_outlast_its_keyring(fleet, entry, home):
    old, file = entry.ring, entry.folder / "keyring"
    with as_sibling(home, old) as sibling:
        assert offer(sibling, offer_of("acme")) == 200
        try:
            entry.replace_ring()
            assert offer(sibling, offer_of("acme")) == "keyring_replaced"
            # The gates find each other again under the new one.
            eventually(lambda: fleet.server_of(entry, fleet.at_home_on(home)) == 1)
        finally:
            entry.ring = old
            old.save(file)


def test_nothing_goes_down_an_open_connection_to_a_holder_of_the_old_keyring(fleet, entry):
    old, port, offers = entry.ring, fleet.free_port(), []
    with scripted_sibling(port, old, lambda head, _: offers.append(head)):
        fleet.settle(siblings=4)
        try:
            entry.replace_ring()
            assert entry.ask(fleet.at_home_on(port)).status == 200
        finally:
            entry.ring = old
            old.save(entry.folder / "keyring")
    assert not offers


def test_a_stranger_at_a_siblings_address_is_offered_nothing(fleet, entry):
    port, offers = fleet.free_port(), []
    with scripted_sibling(port, Keyring.generate(), lambda head, _: offers.append(head)):
        for _ in range(20):
            assert entry.ask(fleet.at_home_on(port)).status == 200
        fleet.settle()
    assert not offers


# Siblings that fail


def test_a_sibling_that_hangs_up_on_an_offer_gets_no_body_and_costs_no_request(fleet, entry, home):
    port, offers = fleet.free_port(), []
    with scripted_sibling(port, entry.ring, lambda head, _: offers.append(head)):
        fleet.settle(siblings=4)
        assert fleet.server_of(entry, fleet.at_home_on(port, home)) == 1
    assert offers


def test_a_request_that_a_sibling_had_whole_is_never_sent_again_and_has_no_key(fleet, entry):
    port, got = fleet.free_port(), []

    def die(head, stream):
        stream.write(ACCEPTED)
        got.append(head + read_until(stream, b"\r\n0\r\n\r\n"))

    with scripted_sibling(port, entry.ring, die):
        fleet.settle(siblings=4)
        headers = [("X-Api-Key", ACME), ("Cookie", "crumb"), ("X-Request-Id", "lost-there")]
        reply = entry.ask(fleet.at_home_on(port), headers=headers)
    assert (reply.status, reply.error["code"]) == (502, "replica_failed")
    assert fleet.counts() == [0, 0, 0, 0]
    [sent] = got
    sent += base64.b64decode(re.search(rb"Offer: (.*)\r", sent)[1])
    assert b"acme" in sent
    assert (b"opening" in sent, ACME.encode() in sent, b"crumb" in sent) == (True, False, False)
    [line] = entry.access_lines("lost-there")
    assert (line["outcome"], line["model"]) == ("replica_failed", None)


def test_a_tenant_has_its_cap_on_each_replica_and_a_429_only_when_all_are_full(fleet, entry):
    for gate in fleet.gates:
        gate.set_policy(max_tenant_requests=1)
    with held_streams(fleet) as hold:
        assert [hold(entry, HELLO).status for _ in range(4)] == [200] * 4
        assert fleet.counts() == [1, 1, 1, 1]
        reply = entry.ask(headers=[("X-Request-Id", "one-too-many")])
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        assert [len(gate.access_lines("one-too-many")) for gate in fleet.gates] == [1, 0, 0, 0]
        assert hold(entry, HELLO, key=ZEPHYR).status == 200


def test_a_capped_tenant_cannot_fill_a_gate_with_uploads_that_no_replica_counts_yet(fleet, entry):
    entry.set_policy(max_tenant_requests=1)
    slow = [("Content-Length", 100), ("Expect", "100-continue")]

    def is_let_in(stack):
        upload = stack.enter_context(contextlib.closing(entry.send(b"", headers=slow)))
        return upload.sock.recv(100).startswith(b"HTTP/1.1 100")

    def uploads_let_in():
        with contextlib.ExitStack() as stack:
            let_in = [is_let_in(stack) for _ in range(6)]
            assert entry.ask(key=ZEPHYR).status == 200
            return sum(let_in)

    assert uploads_let_in() == 4
    eventually(lambda: uploads_let_in() == 4)  # those that hung up have left their places


def test_a_request_that_an_engine_turned_away_is_served_by_another(fleet, entry, home):
    home.engine.answer = lambda exchange: exchange.reply(400, b"{}", **{"X-Kvseal-Salt": "refused"})
    reply = entry.ask(fleet.at_home_on(home, entry), headers=[("X-Request-Id", "turned-away")])
    assert (reply.status, fleet.counts()) == (200, [1, 1, 0, 0])
    eventually(lambda: entry.access_lines("turned-away"))
    assert not home.access_lines("turned-away")


def test_an_engine_that_hangs_up_may_have_run_the_request_so_no_other_does(fleet, entry, home):
    home.engine.answer = lambda _: None
    reply = entry.ask(fleet.at_home_on(home), headers=[("Anthropic-Version", "2023-06-01")])
    assert (reply.status, json.loads(reply.body)["type"]) == (502, "error")
    assert fleet.counts() == [0, 1, 0, 0]


def test_a_gate_whose_engine_is_down_still_passes_requests_on(fleet, entry, home):
    body = fleet.at_home_on(home, entry)
    home.engine.healthy = False
    eventually(lambda: home.admin("/readyz").status == 503)
    assert [fleet.server_of(gate, body) for gate in (entry, home)] == [0, 0]


def test_a_new_replica_takes_only_its_share_and_a_killed_one_costs_no_request(fleet, entry):
    def places():
        return [fleet.server_of(entry, chat(f"scaling {number}")) for number in range(60)]

    before = places()
    with fleet.joined() as new:
        fleet.settle()
        moved = Counter(now for then, now in zip(before, places(), strict=True) if now != then)
        assert list(moved) in ([4], [])
        assert moved[4] < 32  # a fifth is 12
        assert fleet.server_of(entry, body := fleet.at_home_on(new)) == 4
        new.process.kill()
        new.process.wait()
        assert fleet.server_of(entry, body) != 4
        assert places() == before


def test_a_frozen_sibling_delays_a_request_and_does_not_run_it_on_waking(fleet, home):
    def passed_over():
        fleet.settle([hasty], siblings=4)
        body = fleet.at_home_on(home, hasty)
        os.kill(home.process.pid, signal.SIGSTOP)
        try:
            assert hasty.ask(body).status == 200
        finally:
            os.kill(home.process.pid, signal.SIGCONT)
        return hasty.metric(HOPS, outcome="unreachable")

    with fleet.joined(limits={"limits.OFFER_SECONDS": 1}) as hasty:
        eventually(passed_over, timeout=120)
        fleet.settle([hasty], siblings=4)
        eventually(lambda: not home.metric("kvseal_gate_requests_in_flight"))
        assert not home.engine.received


def test_a_draining_gate_finishes_what_it_relays_and_takes_and_makes_no_offer(fleet, entry, home):
    with fleet.joined() as stopping:
        fleet.settle()
        engine = feed(home, *numbered(1))
        with contextlib.closing(stopping.send(fleet.at_home_on(home))) as connection:
            events = events_of(connection.getresponse())
            seen = [next(events)]
            send_the_rest = stopping.begin_upload(fleet.at_home_on(entry))
            stopping.process.terminate()
            eventually(lambda: stopping.admin("/readyz").status == 503)
            assert fleet.server_of(entry, fleet.at_home_on(stopping, entry)) == 0
            assert send_the_rest().status == 200
            assert len(stopping.engine.received) == 1
            eventually(lambda: stopping.ask(key=None).error["code"] == "draining")
            engine.put(*numbered(1, first=2))
            engine.put(b"")
            assert numbers([*seen, *events]) == [1, 2]
        assert stopping.process.wait(30) == 0


@pytest.mark.wide
@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_under_load_no_request_runs_twice_or_gets_anothers_reply(fleet, ending):
    """Clients ask the four gates that stay, and some hang up. A fifth gate ends meanwhile."""
    done, replies, cut_off = threading.Event(), [], []

    def quote(exchange):
        exchange.reply(200, exchange.received.body["messages"][-1]["content"].encode())

    def ask(number):
        for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            mark = f"client {number}, turn {turn}."
            body = chat("a hot opening" if turn % 2 else mark, "yes", mark)
            connection = fleet.gates[turn % 4].send(body, key=(ACME, ZEPHYR)[number % 2])
            if turn % 7 == 3:
                connection.close()
                continue
            try:
                replies.append((mark, finish(connection)))
            except http.client.IncompleteRead:  # its gate was killed after the headers
                cut_off.append(mark)

    with fleet.joined() as leaving, ThreadPoolExecutor(16) as clients:
        fleet.settle()
        for gate in fleet.gates:
            gate.engine.answer = quote
        asking = [clients.submit(ask, number) for number in range(16)]
        try:
            eventually(lambda: len(leaving.engine.received) > 60, timeout=120)
            getattr(leaving.process, ending)()
            leaving.process.wait(120)
            then = len(replies)
            eventually(lambda: len(replies) > then + 100, timeout=120)
        finally:
            done.set()
        for one in asking:
            one.result()
        # An engine may get only a part of a request whose client has left.
        ran = Counter(
            mark
            for gate in fleet.gates
            for one in list(gate.engine.received)
            for mark in set(re.findall(rb"client \d+, turn \d+\.", one.raw))
        )
    assert max(ran.values()) == 1
    failed = [reply for mark, reply in replies if reply.body != mark.encode()]
    assert {reply.error["code"] for reply in failed} <= {"replica_failed"}
    assert len(failed) + len(cut_off) <= (16 if ending == "kill" else 0)


def test_a_canary_serves_what_comes_to_it_and_nothing_else(fleet, entry):
    with fleet.joined(env={"KVSEAL_REVISION": "fedcba9876543210"}) as canary:
        eventually(lambda: "0 of 4 other replicas" in canary.log_text())
        bodies = [fleet.at_home_on(gate) for gate in fleet.gates]
        assert {fleet.server_of(canary, body) for body in bodies} == {4}
        assert 4 not in {fleet.server_of(entry, body) for body in bodies}
        assert canary.metric("kvseal_gate_siblings") == 0
        assert not canary.access_lines("other")
