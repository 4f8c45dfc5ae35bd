"""What crosses the wire."""

import os
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from redis import crc

from kvseal.core.address import Keyspace
from kvseal.store.redis.replies import LONG_ARRAY, MAX_REPLY_BYTES, ProtocolError
from kvseal.store.redis.topology import key_slot
from tests.core.strategies import steady
from tests.store.rig import ACME, parsing

REPLIES = st.recursive(
    st.none()
    | st.integers(-(2**63), 2**63)
    | st.binary(max_size=40)
    | st.text("\r\n$1").map(str.encode),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=6,
)
PUT_GET_PURGE = """
import sys, kvseal
cache = kvseal.SealedCache.connect(sys.argv[1], kvseal.Keyring.generate(), epoch=10**9)
acme = kvseal.Boundary(tenant="a", model="m", weights="w", tokenizer="t", revision="r", region="l")
print(cache.put(acme, [1], b"state"), bytes(cache.get(acme, [1])), cache.purge(all=True))
"""


def resp(reply):
    if isinstance(reply, list):
        return b"*%d\r\n" % len(reply) + b"".join(map(resp, reply))
    if isinstance(reply, bytes):
        return b"$%d\r\n%b\r\n" % (len(reply), reply)
    return b"$-1\r\n" if reply is None else b":%d\r\n" % reply


@steady
@given(st.lists(REPLIES, max_size=4), st.integers(1, 200))
def test_replies_parse_the_same_however_they_are_split(replies, most):
    read = parsing(b"".join(map(resp, replies)), most)
    assert [read() for _ in replies] == replies


@steady
@given(st.lists(REPLIES, max_size=3), st.integers(0, LONG_ARRAY), st.integers(1, 600))
def test_a_long_array_parses_the_same_whatever_lies_among_its_keys(odd, place, most):
    array = [b"key %d" % number for number in range(LONG_ARRAY)]
    array[place:place] = odd
    read = parsing(resp([array, b"after"]) + resp(b"next"), most)
    assert [read(), read()] == [[array, b"after"], b"next"]


@pytest.mark.parametrize(
    "reply",
    [
        b"*1\r\n" * 50,
        b"$%d\r\n" % (MAX_REPLY_BYTES + 1),
        b"*%d\r\n" % MAX_REPLY_BYTES,
        b"+" * 100_000,
        b":" + b"9" * 400 + b"\r\n",
        b"*2000\r\n" + (b"+" * 10_000 + b"\r\n") * 1999,
    ],
    ids=["deep", "long string", "long array", "long line", "long number", "many lines"],
)
def test_a_reply_past_a_limit_is_refused_without_waiting_for_its_end(reply):
    with pytest.raises(ProtocolError):
        parsing(reply)()


@pytest.mark.parametrize(
    "reply", [b"$-2\r\n", b"*-2\r\n", b"%1\r\n", b":\r\n", b":1_0\r\n", b"+OK\n", b"$1\r\nab\r\n"]
)
def test_what_is_not_resp2_is_refused(reply):
    with pytest.raises(ProtocolError):
        parsing(reply)()


@pytest.mark.parametrize("count", [2, LONG_ARRAY])
def test_strings_that_arrive_whole_count_against_the_limit_too(monkeypatch, count):
    monkeypatch.setattr("kvseal.store.redis.replies.MAX_REPLY_BYTES", 500 * count)
    with pytest.raises(ProtocolError):
        parsing(resp([b"k" * 500] * count))()


@pytest.mark.parametrize("stored", [0, 20, 50])
def test_the_longest_prefix_takes_one_round_trip_to_find_and_one_to_fetch(
    server, open_cache, monkeypatch, stored
):
    cache = open_cache(server.url)
    cache.put(ACME, [], b"opens the connection")
    cache.put_blocks(ACME, range(50), [b"block"] * stored, block_size=1)
    events = []
    for name in ("send", "recv_into"):
        real = getattr(socket.socket, name)

        def spy(*arguments, name=name, real=real):
            events.append(name)
            return real(*arguments)

        monkeypatch.setattr(socket.socket, name, spy)
    assert len(cache.get_blocks(ACME, range(50), block_size=1)) == stored
    assert " ".join(events).count("send recv_into") == 1 + bool(stored)


@steady
@given(st.text(min_size=1, max_size=20) | st.just("{glm}"))
def test_a_keys_slot_is_the_one_that_redis_py_gives(prefix):
    key = Keyspace(prefix).counter("0123456789abcdef", 7).encode()
    assert key_slot(key) == crc.key_slot(key)


def test_the_store_works_whatever_redis_py_the_image_has(server, tmp_path):
    (tmp_path / "redis.py").write_text("raise SystemExit('redis-py was loaded')")
    command = [sys.executable, "-c", PUT_GET_PURGE, f"{server.url}?timeout=30"]
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True b'state' 1\n", "")
