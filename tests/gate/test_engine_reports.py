"""The engine's end of what the gate asks it: each request's tokens, and the store's state."""

import asyncio
import json
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from kvseal.engines.api import usage
from kvseal.engines.api.store_state import StoreState
from kvseal.engines.api.usage import Metering, Tokens, current_meter
from kvseal.store.connect import connect
from tests.support.processes import free_port


@dataclass
class Answer:
    counts: Tokens | None
    running: bool = False

    def is_running(self):
        return self.running

    def tokens(self):
        return self.counts


def metering(*answers):
    """Around an engine that runs these for its next request."""
    waiting = list(answers)

    async def engine(*_):
        while waiting:
            current_meter().sequences.append(waiting.pop())

    return Metering(engine)


async def post(app, id_):
    scope = {"type": "http", "method": "POST", "path": "/", "headers": [(b"x-request-id", id_)]}
    await app(scope, None, None)


async def read(app, query):
    sent = []

    async def send(message):
        sent.append(message)

    await app(
        {"type": "http", "method": "GET", "path": usage.PATH, "query_string": query}, None, send
    )
    return json.loads(sent[-1]["body"])


def test_a_requests_sequences_are_added_up_and_kept_until_the_last_has_stopped():
    async def scenario():
        slow = Answer(Tokens(10, 0, 5, 7.0), running=True)
        app = metering(Answer(Tokens(30, 16, 2, 8.0)), slow, Answer(None))
        await post(app, b"a")
        counts = {"prompt_tokens": 40, "cached_tokens": 16, "first_token_at": 7.0}
        assert await read(app, b"id=a&id=b") == {
            "a": counts | {"completion_tokens": 7, "final": False}
        }
        slow.counts, slow.running = Tokens(10, 0, 6, 7.0), False
        assert await read(app, b"id=a") == {"a": counts | {"completion_tokens": 8, "final": True}}
        assert await read(app, b"id=a") == {}

    asyncio.run(scenario())


def test_a_request_that_is_still_being_read_is_not_final():
    async def scenario():
        async def engine(*_):
            assert (await read(app, b"id=a"))["a"]["final"] is False

        await post(app := Metering(engine), b"a")
        assert (await read(app, b"id=a"))["a"]["final"] is True

    asyncio.run(scenario())


@pytest.mark.parametrize("asked", [True, False])
def test_the_engines_records_are_let_go_once_read_or_if_no_gate_asks(monkeypatch, asked):
    monkeypatch.setattr(usage, "RECORD_SECONDS", 3600 if asked else 0)

    async def scenario():
        app = metering(answer := Answer(None))
        record = weakref.ref(answer)
        del answer
        await post(app, b"a")
        assert record()
        await (read(app, b"id=a") if asked else asyncio.sleep(0.001))
        assert not record()

    asyncio.run(scenario())


def test_the_newest_counts_are_kept_for_a_gate_whose_client_reads_slowly(monkeypatch):
    monkeypatch.setattr(usage, "RECORD_SECONDS", 0)
    monkeypatch.setattr(usage, "MAX_UNREAD", 2)

    async def engine(*_):
        current_meter().sequences.append(Answer(Tokens(30, 16, 2, 8.0)))

    async def scenario():
        app = Metering(engine)
        for id_ in (b"a", b"b", b"c"):
            await post(app, id_)
            await asyncio.sleep(0.001)
        found = await read(app, b"id=a&id=b&id=c")
        assert {id_: one["prompt_tokens"] for id_, one in found.items()} == {"b": 30, "c": 30}
        assert await read(app, b"id=b") == {}

    asyncio.run(scenario())


def test_a_store_that_the_model_cannot_use_is_never_asked_and_status_says_why():
    with_one, without = (SimpleNamespace(store_url=url) for url in ("not even a URL", None))
    stores = [StoreState(pod, "it pools") for pod in (with_one, without)]
    for store in stores:
        store.start()
    unused = {"answered": False, "error": None, "unused": "it pools"}
    assert [store.state for store in stores] == [unused, None]


def test_the_store_has_never_answered_or_answers_or_has_stopped(caplog):
    port = free_port()
    up, down = connect("memory://"), connect(f"redis://:swordfish@127.0.0.1:{port}")
    refused = f"127.0.0.1:{port}: Connection refused"
    store, seen = StoreState(SimpleNamespace(store_prefix="test")), []
    for backend in (down, down, up, down, up, down, down):
        store.check(backend)
        seen.append((store.state["answered"], store.state["error"]))
    # One miss between two answers is not reported.
    assert seen == [*[(False, refused)] * 2, *[(True, None)] * 4, (True, refused)]
    failed = f"the store does not answer: {refused}"
    assert caplog.messages == [failed, "the store answers again", failed]
