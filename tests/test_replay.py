"""The benchmark's replay of a trace, on traces whose hits can be worked out by hand."""

import gzip
import json

import pytest

from benchmarks import replay
from benchmarks.replay import BLOCK_TOKENS, Request
from kvseal.core.policy import Policy

FOR_EVER = 10**12


def request(seconds, *ids):
    return Request(seconds, list(ids), len(ids) * BLOCK_TOKENS)


def sealed(trace, sent_as=replay.as_chat, blocks=None, **policy):
    return replay.sealed(trace, list(map(sent_as, trace)), Policy(**policy), blocks)


def test_a_trace_is_read_in_seconds_and_a_partial_block_is_never_hit(tmp_path):
    line = {"timestamp": 61000, "input_length": BLOCK_TOKENS + 1, "hash_ids": [0, 1]}
    line["output_length"] = 1
    (path := tmp_path / "trace.gz").write_bytes(gzip.compress(f"{json.dumps(line)}\n".encode() * 2))
    assert replay.stock(replay.read(path)) == {1: 1}


def test_a_block_is_hit_until_it_has_gone_unused_for_the_ttl():
    trace = [request(seconds, 0, 1) for seconds in (0, 599, 1198, 1798)]
    assert replay.stock(trace).total() == 6
    assert +sealed(trace, ttl=600, epoch=FOR_EVER) == {9: 2, 19: 2}


def test_a_full_pool_gives_up_the_end_of_the_least_recently_used_prompt():
    trace = [request(0, 0, 1, 2), request(0, 0, 3), request(60, 0, 1, 2)]
    assert replay.stock(trace, 3) == sealed(trace, blocks=3, epoch=FOR_EVER) == {0: 1, 1: 2}


def test_chats_turn_over_evenly_and_prompts_that_begin_alike_all_at_once():
    """Each of 200 conversations returns every minute, so it goes cold once in an epoch of 4."""
    trace = [request(60 * at, 0, n, -n) for at in range(5) for n in range(1, 201)]
    unbounded, expected = replay.stock(trace), replay.on_average(trace, Policy(epoch=240))
    chats, plain = (sealed(trace, way, epoch=240) for way in (replay.as_chat, replay.as_completion))
    for hits in (chats, plain):
        assert hits.total() == pytest.approx(expected.total(), abs=4)
    assert expected.total() == 999 + 200 * 3 * 2
    assert replay.kept(chats, unbounded)[1] > 0.6
    assert replay.kept(plain, unbounded)[1] < 1 / 3
