"""Whatever is wrong with the store, reads miss and writes fail, soon, and both recover."""

import socket
import threading
import time

import pytest

from kvseal import StoreError
from kvseal.store.redis import node
from tests.store.rig import ACME, TOKENS, counting
from tests.store.servers import Server, impostor
from tests.support.processes import eventually, free_port

FAULTS = {"kv_miss:store_fault": 1, "dropped_writes:store_fault": 1}
# What would hang a call without its timeout lasts for ever, so the test's own limit catches it.
pytestmark = pytest.mark.timeout(120)


def assert_fails_softly(cache):
    with counting() as counts:
        assert cache.get(ACME, TOKENS) is None
        assert cache.put(ACME, TOKENS, b"state") is False
    assert counts == FAULTS


def works(cache):
    return cache.put(ACME, TOKENS, b"state") and cache.get(ACME, TOKENS) == b"state"


@pytest.mark.engine
def test_a_store_that_starts_late_is_used_at_once(tmp_path, open_cache, caplog):
    server = Server("redis", tmp_path)
    cache = open_cache(server.url)
    assert_fails_softly(cache)
    assert f"127.0.0.1:{server.port}: Connection refused" in caplog.text
    with server:
        assert works(cache)


def test_a_restart_between_two_calls_costs_nothing(own_server, open_cache):
    cache = open_cache(own_server.url)
    assert works(cache)
    own_server.stop()
    own_server.start()
    assert works(cache)


def test_an_outage_is_logged_sparingly(open_cache, caplog):
    cache = open_cache(f"redis://127.0.0.1:{free_port()}")
    for _ in range(20):
        cache.get(ACME, TOKENS)
    assert len(caplog.records) == 1


def test_a_frozen_store_times_out_and_its_late_replies_reach_nobody(own_server, open_cache):
    cache = open_cache(f"{own_server.url}?timeout=0.5")
    eventually(lambda: all(cache.put_many(ACME, [(TOKENS, b"state"), ([1], b"one")])))
    with own_server.frozen():
        assert_fails_softly(cache)
        with pytest.raises(StoreError, match="timed out"):
            cache.purge(all=True)
    with counting() as counts:
        assert eventually(lambda: cache.get(ACME, [1])) == b"one"
    assert "kv_reject_mismatch" not in counts


def test_a_large_write_to_a_frozen_store_gives_up(own_server, open_cache):
    cache = open_cache(f"{own_server.url}?timeout=0.5")
    eventually(lambda: works(cache))
    with own_server.frozen():
        assert cache.put_many(ACME, [([n], bytes(8 << 20)) for n in range(8)]) == [False] * 8
    eventually(lambda: works(cache))


def test_a_store_that_timed_out_is_left_alone_for_a_while(open_cache, monkeypatch):
    monkeypatch.setattr(node, "FIRST_REST", 600)
    monkeypatch.setattr(node, "LONGEST_REST", 600)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cache = open_cache(f"redis://127.0.0.1:{silent.getsockname()[1]}?timeout=0.5")
        for _ in range(5):
            assert_fails_softly(cache)
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_a_full_store_refuses_writes_but_still_serves(own_server, open_cache, caplog):
    cache = open_cache(own_server.url)
    assert works(cache)
    own_server.admin.config_set("maxmemory", 1)
    assert cache.put(ACME, [1], b"more") is False
    assert cache.get(ACME, TOKENS) == cache.get(ACME, TOKENS) == b"state"
    assert "the server answered OOM" in caplog.text
    own_server.admin.config_set("maxmemory", 0)
    assert cache.put(ACME, [1], b"more")


def test_a_primary_that_became_a_replica_is_named(own_server, open_cache):
    cache = open_cache(own_server.url)
    assert works(cache)
    own_server("REPLICAOF", "127.0.0.1", free_port())
    assert cache.put(ACME, TOKENS, b"state") is False
    with pytest.raises(StoreError, match="is a replica"):
        cache.purge(all=True)
    own_server("REPLICAOF", "NO", "ONE")
    assert works(cache)


def test_a_resolver_that_hangs_is_left_behind(open_cache, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: release.wait() and [])
    try:
        assert_fails_softly(open_cache("redis://store.invalid?timeout=0.2"))
    finally:
        release.set()


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"HTTP/1.1 400 Bad Request\r\n\r\n",
        b"$100\r\nshort",
        b"$3\r\ntoolong\r\n:1\r\n",
        b"$-7\r\n",
        b"\r\n",
        b":1\r\n:1\r\n",
        b"*99999999999\r\n",
        b"*1\r\n" * 5000,
        b"*1\r\n$99999999999\r\n",
        b"$" + b"9" * 5000 + b"\r\n",
        b"-MOVED 1 127.0.0.1:1\r\n" * 2,
        b"-\xff\xfe\r\n-\r\n",
    ],
    ids=lambda reply: repr(reply[:16]),
)
def test_a_reply_that_is_not_redis_is_a_fault(open_cache, reply):
    with impostor(lambda connection: connection.sendall(reply)) as url:
        cache = open_cache(url)
        assert_fails_softly(cache)
        with pytest.raises(StoreError):
            cache.purge(all=True)


@pytest.mark.parametrize(
    ("opening", "filler", "pause"),
    [
        (b"$100000\r\n", b"x", 0.02),
        (b"+", b"x", 0.02),
        (b"+", b"x" * 65536, 0),
        (b"$999999999999999\r\n", b"x" * 65536, 0),
    ],
    ids=["trickled value", "trickled line", "endless line", "endless value"],
)
def test_a_reply_that_never_ends_is_cut_off(open_cache, opening, filler, pause):
    def answer(connection):
        connection.sendall(opening)
        while True:
            connection.sendall(filler)
            time.sleep(pause)

    with impostor(answer) as url:
        assert_fails_softly(open_cache(f"{url}?timeout=0.3"))


def test_a_login_that_is_not_confirmed_goes_no_further(open_cache, caplog):
    with impostor(lambda connection: connection.sendall(b":1\r\n")) as url:
        assert_fails_softly(open_cache(url.replace("//", "//:hunter2@")))
    assert "not what Redis would send" in caplog.text


def test_the_text_of_a_servers_error_is_never_logged(open_cache, caplog):
    error = b"-ERR unknown command 'AUTH', with args beginning with: 'hunter2'\r\n"
    with impostor(lambda connection: connection.sendall(error)) as url:
        assert_fails_softly(open_cache(url.replace("//", "//:hunter2@")))
    assert "the server answered ERR to AUTH" in caplog.text
    assert "hunter2" not in caplog.text
