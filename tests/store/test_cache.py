import array
import os
import re
import subprocess
import sys
import weakref
from dataclasses import fields, replace
from pathlib import Path

import numpy
import pytest

from kvseal import Boundary, ConfigError, Keyring, SealedCache
from kvseal.core.boundary import tenant_label
from kvseal.core.envelope import PIECE_BYTES
from kvseal.store.buffers import HUGE_PAGE_BYTES
from tests.store.rig import ACME, GLOBEX, LONG_EPOCH, TOKENS, counting


def test_a_payload_of_any_size_comes_back(cache):
    for size in (0, 1, 15, 16, 70_000, *(PIECE_BYTES + n for n in (-16, -15, 0, 1)), 8 << 20):
        payload = os.urandom(size)
        with counting() as counts:
            assert cache.put(ACME, TOKENS, payload)
            assert bytes(cache.get(ACME, TOKENS)) == payload
        assert counts == {"kv_write": 1, "kv_hit": 1}


@pytest.mark.parametrize(
    "payload",
    [
        bytearray(b"abc"),
        memoryview(b"abcdef")[::2],
        array.array("d", [1.5, 2.5]),
        numpy.arange(12, dtype=numpy.float16).reshape(3, 4),
        numpy.arange(12).reshape(3, 4).T,
        numpy.arange(4, dtype=">i4"),
        numpy.zeros((0, 3)),
        numpy.float32(2.5),
    ],
    ids=lambda payload: type(payload).__name__,
)
def test_any_buffer_is_stored_as_its_bytes_in_c_order(memory, ring, clock, payload):
    cache = SealedCache(memory, ring, clock=clock)
    assert cache.put(ACME, TOKENS, payload)
    assert cache.get(ACME, TOKENS) == memoryview(payload).tobytes()


def test_a_batch_of_large_payloads_comes_back_in_buffers_of_their_own(cache):
    payloads = [os.urandom(HUGE_PAGE_BYTES + extra) for extra in (-1, 0, 1, 5000)]
    cache.put_blocks(ACME, range(4), payloads, block_size=1)
    found = cache.get_blocks(ACME, range(4), block_size=1)
    assert list(map(bytes, found)) == payloads
    assert len({id(view.obj) for view in found}) == 4


def test_no_payload_of_a_batch_shows_another(cache):
    payloads = [os.urandom(size) for size in (600_001, 0, 5, 1_900_000, 600_001) * 3]
    assert all(cache.put_blocks(ACME, range(15), payloads, block_size=1))
    found = cache.get_blocks(ACME, range(15), block_size=1)
    assert [bytes(one) for one in found] == [bytes(one.obj) for one in found] == payloads


def test_a_result_is_the_callers_own_to_change(cache):
    cache.put(ACME, TOKENS, b"state")
    cache.get(ACME, TOKENS)[:] = b"xxxxx"
    assert cache.get(ACME, TOKENS) == b"state"


def test_a_change_to_any_field_of_the_boundary_is_a_plain_miss(cache):
    cache.put(ACME, TOKENS, b"state")
    with counting() as counts:
        for field in fields(Boundary):
            assert cache.get(replace(ACME, **{field.name: "other"}), TOKENS) is None, field.name
    assert counts == {"kv_miss:absent": len(fields(Boundary))}
    assert cache.get(replace(ACME), TOKENS) == b"state"


def test_the_prompt_step_extra_prefix_and_generation_each_select_the_entry(cache, backend, ring):
    where = {"step": 3, "extra": b"rank 0"}
    cache.put(ACME, TOKENS, b"state", **where)
    assert cache.get(ACME, TOKENS[:-1], **where) is None
    assert cache.get(ACME, [0, *TOKENS[1:]], **where) is None
    assert cache.get(ACME, TOKENS, step=4, extra=b"rank 0") is None
    assert cache.get(ACME, TOKENS, step=3, extra=b"rank 1") is None
    same = {"prefix": "glm", "epoch": LONG_EPOCH}
    for other in ({"prefix": "other"}, {"generation": 1}):
        assert SealedCache(backend, ring, **same | other).get(ACME, TOKENS, **where) is None
    assert SealedCache(backend, ring, **same).get(ACME, numpy.array(TOKENS), **where) == b"state"


def test_a_batch_answers_for_each_item_in_order(cache):
    assert cache.put_many(ACME, [([n], b"%d" % n) for n in range(0, 600, 2)]) == [True] * 300
    found = cache.get_many(ACME, ([n] for n in range(600)))
    assert found == [None if n % 2 else b"%d" % n for n in range(600)]
    assert cache.put_many(ACME, []) == cache.get_many(ACME, []) == []


def test_blocks_give_the_longest_shared_prefix(cache):
    assert cache.put_blocks(ACME, range(14), [b"a", b"b", b"c"], block_size=4) == [True] * 3
    assert cache.get_blocks(ACME, range(40), block_size=4) == [b"a", b"b", b"c"]
    with counting() as counts:
        assert cache.get_blocks(ACME, [*range(9), *[7] * 20], block_size=4) == [b"a", b"b"]
    assert counts == {"kv_hit": 2, "kv_miss:absent": 1}
    assert cache.get_blocks(ACME, range(3), block_size=4) == []
    assert cache.get_blocks(GLOBEX, range(14), block_size=4) == []


def test_a_block_depends_on_every_token_before_it(cache):
    cache.put_blocks(ACME, [1, 2, 3, 4], [b"a", b"b"], block_size=2)
    cache.put_blocks(ACME, [9, 9], [b"z"], block_size=2)
    assert cache.get_blocks(ACME, [9, 9, 3, 4], block_size=2) == [b"z"]


def test_blocks_stop_at_a_gap_until_it_is_filled(cache):
    cache.put_blocks(ACME, range(6), [b"a"], block_size=2)
    cache.put_blocks(ACME, range(6), [b"c"], block_size=2, first=2)
    assert cache.get_blocks(ACME, range(6), block_size=2) == [b"a"]
    cache.put_blocks(ACME, range(6), [b"b"], block_size=2, first=1)
    assert cache.get_blocks(ACME, range(6), block_size=2) == [b"a", b"b", b"c"]


def test_blocks_of_another_size_and_whole_payloads_are_kept_apart(cache):
    cache.put_blocks(ACME, range(4), [b"a", b"b"], block_size=2)
    assert cache.get_blocks(ACME, range(4), block_size=4) == []
    assert cache.get(ACME, range(4)) is None


def test_a_reader_of_the_store_finds_no_name_prompt_or_payload(cache, raw):
    boundary = replace(ACME, user="alice-smith", session="session-one", agent="agent-seven")
    cache.put(boundary, TOKENS, b"the private tensor", extra="batch-nine")
    cache.get(boundary, TOKENS, extra="batch-nine")
    everything = b"".join(key.encode() + raw.get(key) for key in raw.keys(""))
    texts = ["acme-corp", "alice-smith", "session-one", "agent-seven", "batch-nine", "glm-5.3"]
    for secret in [*map(str.encode, texts), b"private tensor", array.array("q", TOKENS).tobytes()]:
        # A label has room for eight bytes of a name, and a key spells them in hex.
        assert secret[:8] not in everything
        assert secret[:8].hex().encode() not in everything
    label = cache.tenant_label("acme-corp")
    assert label != tenant_label(Keyring.generate(), "acme-corp")
    assert re.fullmatch(f"kv:glm:sha256%3Aabc:{label}:0:[0-9a-f]{{64}}", *raw.keys())


def test_two_tenants_entries_for_one_prompt_cannot_be_linked(cache, raw):
    first, second = (
        raw.get(raw.written_by(lambda who=who: cache.put(who, TOKENS, bytes(64))))
        for who in (ACME, GLOBEX)
    )
    # After the region's and the model's digests, which they share on purpose.
    assert not any(first[at : at + 8] in second for at in range(124, len(first) - 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.put(ACME, TOKENS, "text"), "not str"),
        (lambda c: c.put(ACME, TOKENS, None), "not NoneType"),
        (lambda c: c.get("acme", TOKENS), "a Boundary is needed"),
        (lambda c: c.get(ACME, "a prompt"), "token_ids"),
        (lambda c: c.get(ACME, TOKENS, step=-1), "step"),
        (lambda c: c.get(ACME, TOKENS, step=1.5), "step"),
        (lambda c: c.get(ACME, TOKENS, extra=5), "extra"),
        (lambda c: c.get_blocks(ACME, TOKENS, block_size=0), "block_size"),
        (lambda c: c.put_blocks(ACME, TOKENS, [b""] * 3, block_size=2), "2 whole blocks"),
        (lambda c: c.put_blocks(ACME, TOKENS, [b""], block_size=2, first=-1), "2 whole blocks"),
        (lambda c: c.top_tenants(0), "limit"),
    ],
)
def test_a_wrong_argument_is_named(memory, ring, call, message):
    with pytest.raises(ConfigError, match=message):
        call(SealedCache(memory, ring))


@pytest.mark.parametrize(
    "setting",
    [{"prefix": ""}, {"prefix": "p" * 257}, {"ttl": 0}, {"epoch": 1.5}, {"max_entry_bytes": 2**30}],
    ids=lambda setting: next(iter(setting)),
)
def test_a_wrong_setting_is_named(ring, setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        SealedCache.connect("memory://", ring, **setting)


@pytest.mark.engine
def test_importing_the_package_loads_nothing_heavy():
    heavy = "{'torch', 'kubernetes', 'kopf', 'aiohttp', 'numpy', 'redis'}"
    script = (
        "import sys, kvseal; assert 'prometheus_client' not in sys.modules; kvseal.SealedCache; "
        f"print({heavy} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_quickstart_runs(server):
    example = Path(__file__).parents[2] / "examples/library/quickstart.py"
    output = subprocess.check_output(
        [sys.executable, example, f"{server.url}?timeout=30"], text=True
    )
    assert "globex gets: None\npurged: 1" in output
    assert "stored: True" in output


def test_a_ring_function_that_gives_no_ring_is_a_counted_miss(memory, caplog):
    cache = SealedCache(memory, lambda: None)
    with counting() as counts:
        assert not cache.put(ACME, TOKENS, b"state")
        assert cache.get(ACME, TOKENS) is None
    assert counts == {"dropped_writes:bad_config": 1, "kv_miss:bad_config": 1}
    assert "returned NoneType, not a Keyring" in caplog.text


def test_a_url_in_place_of_a_back_end_is_refused(ring):
    with pytest.raises(ConfigError, match=r"use SealedCache\.connect"):
        SealedCache("memory://", ring)


def test_batches_may_come_from_generators_but_must_be_pairs(memory, ring, clock):
    cache = SealedCache(memory, ring, clock=clock)
    assert cache.put_blocks(ACME, [1, 2], iter([b"a", b"b"]), block_size=1) == [True, True]
    assert cache.put_many(ACME, zip([[1]], [b"a"], strict=True)) == [True]
    with pytest.raises(ConfigError, match="takes pairs"):
        cache.put_many(ACME, [b"a payload alone"])


def test_a_cache_does_not_keep_every_boundary_that_it_has_seen(memory, ring, monkeypatch):
    monkeypatch.setattr("kvseal.store.cache.MAX_KEPT_BOUNDARIES", 3)
    cache, seen = SealedCache(memory, ring), weakref.WeakSet()
    for number in range(10):
        seen.add(boundary := replace(ACME, session=str(number)))
        cache.get(boundary, TOKENS)
    assert len(seen) <= 3
