import contextlib
import http.client
import queue
from dataclasses import replace

import openai
import pytest

from kvseal.core.binder import Binder
from kvseal.core.policy import TenantPolicy
from tests.gate.rig import ACME, COMPLETIONS, HELLO, ZEPHYR, started
from tests.gate.streaming import RESUMABLE, after, events_of, numbered, numbers, read_events
from tests.support.processes import eventually

pytestmark = pytest.mark.engine

KIB = 2**10
BUFFERED = "kvseal_gate_resume_bytes"


def feed(gate, *first):
    """The engine sends what is put in the queue. An empty chunk ends its stream; None breaks it."""
    chunks = queue.SimpleQueue()

    def answer(exchange):
        exchange.begin_stream()
        for chunk in first:
            exchange.chunk(chunk)
        while chunk := chunks.get():
            exchange.chunk(chunk)
        if chunk is not None:
            exchange.chunk(b"")

    gate.engine.answer = answer
    return chunks


def abandoned(gate, **kwargs):
    """The first event of a stream that its client has left, and that the engine never ends."""

    def answer(exchange):
        exchange.begin_stream()
        exchange.chunk(b"".join(numbered(2)))
        exchange.wait_for_hangup()

    gate.engine.answer = answer
    return read_events(gate.send(**{"headers": RESUMABLE} | kwargs), 1)[0]


def refusal(gate, event, headers=(), **kwargs):
    reply = gate.ask(headers=[*after(event), *headers], **kwargs)
    return reply.status, reply.error["code"]


GONE, ANOTHERS = (410, "stream_gone"), (403, "binder_of_another")


@pytest.fixture(scope="module")
def resuming():
    limits = {
        "limits.STREAM_BYTES": 64 * KIB,
        "limits.TENANT_STREAMS_BYTES": 128 * KIB,
        "limits.ALL_STREAMS_BYTES": 160 * KIB,
    }
    with started(limits=limits) as rig:
        yield rig


@pytest.fixture
def gate(resuming):
    """With small buffers, and empty at the start of each test."""
    resuming.set_policy(enabled=False)
    eventually(lambda: resuming.status() and resuming.metric(BUFFERED) == 0)
    resuming.set_policy()
    resuming.engine.reset()
    return resuming


def test_a_stream_outlives_each_disconnect_with_nothing_lost_or_repeated(gate):
    engine = feed(gate, *numbered(5))
    seen = read_events(gate.send(headers=RESUMABLE), 2)
    for number in range(6, 12):
        engine.put(*numbered(1, first=number))
        seen += read_events(gate.send(headers=after(seen[-1])), 1)
    engine.put(b"")
    seen += read_events(gate.send(headers=after(seen[-1])))
    assert numbers(seen) == list(range(1, 12))
    assert len(gate.engine.received) == 1


def test_a_stream_that_has_ended_can_still_be_resumed(gate):
    gate.engine.stream(*numbered(3))
    whole = read_events(gate.send(headers=RESUMABLE))
    assert numbers(read_events(gate.send(headers=after(whole[0])))) == [2, 3]
    assert read_events(gate.send(headers=after(whole[-1]))) == []


def test_a_stream_that_was_not_asked_for_as_resumable_has_no_binders_and_no_buffer(gate):
    assert abandoned(gate, headers=[]).id is None
    assert gate.engine.hung_up.wait(20)
    assert gate.metric(BUFFERED) == 0


def test_a_doubtful_wish_for_a_resumable_stream_is_refused(gate):
    assert gate.ask(headers=[("X-Kvseal-Resumable", "yes")]).status == 400


def test_a_resume_ends_the_reader_before_it(gate):
    engine = feed(gate, *numbered(1))
    with contextlib.closing(gate.send(headers=RESUMABLE)) as old:
        response = old.getresponse()
        new = gate.send(headers=after(next(events_of(response))))
        with pytest.raises(http.client.IncompleteRead):
            response.read()
    engine.put(*numbered(1, first=2))
    engine.put(b"")
    assert numbers(read_events(new)) == [2]


def test_no_resume_starts_before_the_last_one(gate):
    gate.engine.stream(*numbered(3))
    first, second, _ = read_events(gate.send(headers=RESUMABLE))
    for _ in range(2):
        assert numbers(read_events(gate.send(headers=after(second)))) == [3]
    assert refusal(gate, first) == (409, "binder_superseded")


def test_a_resume_needs_the_same_tenant_session_agent_and_route(gate):
    session = [("X-Kvseal-Session", "1")]
    event = abandoned(gate, headers=RESUMABLE + session)
    before = gate.metric("kvseal_gate_binders_refused_total", reason="caller")
    assert refusal(gate, event, session, key=None) == (401, "invalid_api_key")
    assert refusal(gate, event, session, key=ZEPHYR) == ANOTHERS
    assert refusal(gate, event) == ANOTHERS
    assert refusal(gate, event, [("X-Kvseal-Session", "2")]) == ANOTHERS
    assert refusal(gate, event, [*session, ("X-Kvseal-Agent", "a")]) == ANOTHERS
    assert refusal(gate, event, session, path=COMPLETIONS) == GONE
    assert gate.metric("kvseal_gate_binders_refused_total", reason="caller") == before + 4
    assert numbers(read_events(gate.send(headers=after(event) + session), 1)) == [2]


def test_a_resume_needs_the_same_user_though_the_tenant_shares_its_cache(gateway):
    gateway.engine.stream(*numbered(2))
    ada, bob = ([("X-Team", "acme"), ("X-User", user)] for user in ("ada", "bob"))
    first, _ = read_events(gateway.send(headers=RESUMABLE + ada))
    assert refusal(gateway, first, bob) == ANOTHERS
    assert numbers(read_events(gateway.send(headers=after(first) + ada))) == [2]


@pytest.mark.parametrize("change", [{"revision": "other"}, {"region": "other"}, {"expires": 1}])
def test_a_binder_of_another_revision_or_region_or_past_its_time_is_a_410(gate, change):
    event = abandoned(gate)
    binder = replace(Binder.verify(event.id, gate.ring, 0), **change)
    assert refusal(gate, replace(event, id=binder.sign(gate.ring))) == GONE


def test_without_a_sound_binder_there_is_no_resume_and_no_new_request(gate):
    event = abandoned(gate)
    stream_id = Binder.verify(event.id, gate.ring, 0).stream
    for text in ("", "1", stream_id, event.id[:-1], event.id[:-4] + "AAAA"):
        assert refusal(gate, replace(event, id=text)) == (400, "invalid_binder")
    assert refusal(gate, event, after(event)) == (400, "invalid_binder")
    assert len(gate.engine.received) == 1


def test_a_routine_rotation_leaves_a_stream_resumable(gate):
    event = abandoned(gate)
    gate.ring = gate.ring.rotated()
    gate.ring.save(gate.folder / "keyring")
    assert numbers(read_events(gate.send(headers=after(event)), 1)) == [2]


def test_a_stream_is_aborted_and_forgotten_when_its_grace_runs_out():
    with started("--resume-grace", "0.2") as gate:
        event = abandoned(gate)
        assert gate.engine.hung_up.wait(20)
        assert (refusal(gate, event), gate.metric(BUFFERED)) == (GONE, 0)


ENDINGS = {
    "a purge": lambda gate: gate.set_policy(generation=1),
    "a tenant's purge": lambda gate: gate.set_policy(tenants={"acme": TenantPolicy(generation=1)}),
    "the switch": lambda gate: gate.set_policy(enabled=False),
    "a tenant's switch": lambda gate: gate.set_policy(tenants={"acme": TenantPolicy(cache=False)}),
    "a block": lambda gate: gate.set_policy(tenants={"acme": TenantPolicy(blocked=True)}),
    "a new keyring": lambda gate: gate.replace_ring(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_waiting_stream_is_dropped_for_good_by(gate, ending):
    event = abandoned(gate)
    assert gate.metric(BUFFERED) > 0
    ENDINGS[ending](gate)
    eventually(lambda: gate.status()["staleRequests"] == gate.metric(BUFFERED) == 0)
    assert gate.engine.hung_up.wait(20)
    gate.set_policy()
    assert refusal(gate, event) == GONE


def test_a_purge_counts_at_once_and_spares_other_tenants(gate):
    acme, zephyr = abandoned(gate), abandoned(gate, key=ZEPHYR)
    ENDINGS["a tenant's purge"](gate)
    assert refusal(gate, acme) == GONE
    assert numbers(read_events(gate.send(headers=after(zephyr), key=ZEPHYR), 1)) == [2]


def test_the_switch_fails_no_stream_but_ends_its_binders(gate):
    engine = feed(gate, *numbered(1))
    with contextlib.closing(gate.send(headers=RESUMABLE)) as connection:
        events = events_of(connection.getresponse())
        first = next(events)
        gate.set_policy(enabled=False)
        assert refusal(gate, first) == GONE
        engine.put(*numbered(1, first=2))
        engine.put(b"")
        assert [(event.id, event.data) for event in events] == [(None, "2")]
    assert abandoned(gate).id is None


def test_a_stream_that_the_engine_broke_off_does_not_look_whole_after_a_resume(gate):
    engine = feed(gate, *numbered(2))
    [first] = read_events(gate.send(headers=RESUMABLE), 1)
    engine.put(None)
    with pytest.raises(http.client.IncompleteRead, match="bytes read"):
        gate.ask(headers=after(first))


def test_a_long_stream_keeps_only_its_newest_events(gate):
    gate.engine.stream(*numbered(200, padding=KIB))
    whole = read_events(gate.send(headers=RESUMABLE))
    assert numbers(whole) == list(range(1, 201))
    assert gate.metric(BUFFERED) <= 64 * KIB
    assert refusal(gate, whole[0]) == GONE
    assert numbers(read_events(gate.send(headers=after(whole[-3])))) == [199, 200]


def test_a_full_buffer_holds_the_engine_back_and_loses_nothing(gate):
    engine = feed(gate, *numbered(1))
    [first] = read_events(gate.send(headers=RESUMABLE), 1)
    eventually(lambda: gate.metric("kvseal_gate_requests_in_flight") == 0)
    for chunk in (*numbered(4000, first=2, padding=KIB), b""):
        engine.put(chunk)
    # One read from the engine may come on top of the cap.
    assert eventually(lambda: (size := gate.metric(BUFFERED)) > 60 * KIB and size) < 1024 * KIB
    assert not engine.empty()
    assert numbers(read_events(gate.send(headers=after(first)))) == list(range(2, 4002))


def test_finished_streams_make_room_and_the_largest_tenants_go_first(gate):
    gate.engine.stream(*numbered(2, padding=25 * KIB))
    acme = [read_events(gate.send(headers=RESUMABLE))[0] for _ in range(3)]
    assert refusal(gate, acme[0]) == GONE
    zephyr, _ = read_events(gate.send(headers=RESUMABLE, key=ZEPHYR))
    assert refusal(gate, acme[1]) == GONE
    for event, key in ((acme[2], ACME), (zephyr, ZEPHYR)):
        assert numbers(read_events(gate.send(headers=after(event), key=key))) == [2]


def test_the_openai_client_reads_a_resumable_stream_that_has_keep_alive_comments(gate):
    chunk, comment = b'data: {"id": "1"}\n\n', b": keep-alive\n\n"
    gate.engine.stream(comment, chunk, comment, chunk, b"data: [DONE]\n\n")
    with openai.OpenAI(base_url=f"http://127.0.0.1:{gate.port}/v1", api_key=ACME) as client:
        stream = client.chat.completions.create(**HELLO, stream=True, extra_headers=dict(RESUMABLE))
        assert [part.id for part in stream] == ["1", "1"]
