"""TTLs, epochs, clocks that disagree, and key rotation."""

import os
from collections import Counter
from dataclasses import replace

import pytest

from kvseal import ConfigError, Keyring, SealedCache
from kvseal.core.epoch import phase
from kvseal.store.connect import connect
from tests.store.rig import ACME, LONG_EPOCH, TOKENS, Clock, Raw, counting
from tests.support.processes import eventually


@pytest.fixture
def cache(memory, ring, clock):
    """With the clock at the very start of one of ACME's epochs."""
    clock.now -= (clock.now + phase(ring, 900, ACME.digest(ring))) % 900
    return SealedCache(memory, ring, ttl=600, epoch=900, clock=clock)


def test_an_unused_entry_goes_after_its_ttl(cache, clock):
    cache.put_many(ACME, [([1], b"one"), ([2], b"two")])
    clock.now += 599
    assert cache.get(ACME, [1]) == b"one"
    clock.now += 2
    assert cache.get_many(ACME, [[1], [2]]) == [b"one", None]


def test_a_hit_renews_the_ttl_but_never_past_the_entrys_expiry(cache, memory, clock):
    raw = Raw(memory)
    key = raw.written_by(lambda: cache.put(ACME, TOKENS, b"state"))
    for wait, left in ((200, 600), (300, 400), (399, 1)):
        clock.now += wait
        assert cache.get(ACME, TOKENS) == b"state"
        assert raw.ttl(key) == left


def test_a_ttl_longer_than_the_epoch_is_cut_to_it(memory, ring, clock):
    cache, raw = SealedCache(memory, ring, ttl=5000, epoch=900, clock=clock), Raw(memory)
    assert raw.ttl(raw.written_by(lambda: cache.put(ACME, TOKENS, b"state"))) == 900


def test_a_real_store_holds_nothing_without_a_ttl_and_a_hit_renews_it(backend, ring, raw):
    cache = SealedCache(backend, ring, ttl=600, epoch=LONG_EPOCH)
    key = raw.written_by(lambda: cache.put(ACME, TOKENS, b"state"))
    assert 500 < raw.ttl(key) <= 600
    raw.set(key, raw.get(key), ttl=100)
    assert cache.get(ACME, TOKENS) == b"state"
    assert 500 < raw.ttl(key) <= 600
    assert [raw.ttl(key) > 0 for key in raw.keys("")] == [True, True]


def test_a_real_store_is_told_when_entries_and_hit_counts_must_leave(server, ring, clock):
    cache = SealedCache(connect(f"{server.url}?timeout=30"), ring, ttl=600, epoch=900, clock=clock)
    assert cache.put(ACME, TOKENS, b"state")
    assert cache.get(ACME, TOKENS)
    counter = eventually(lambda: server.admin.keys("kvhits:*"))
    [entry] = server.admin.keys("kv:*")
    assert 0 < server.admin.ttl(entry) <= 600
    assert 0 < server.admin.ttl(*counter) <= 2 * 900


def test_a_new_epoch_starts_cold_however_busy_the_entry(cache, clock):
    clock.now += 800
    cache.put(ACME, TOKENS, b"state")
    clock.now += 99
    assert cache.get(ACME, TOKENS) == b"state"
    clock.now += 1
    with counting() as counts:
        assert cache.get(ACME, TOKENS) is None
    assert counts == {"kv_miss:absent": 1}


def test_boundaries_do_not_all_go_cold_together(memory, ring, clock):
    cache = SealedCache(memory, ring, ttl=900, epoch=900, clock=clock)
    users = [replace(ACME, user=str(number)) for number in range(300)]
    for user in users:
        cache.put(user, TOKENS, b"state")
    clock.now += 450
    assert 90 < sum(cache.get(user, TOKENS) is None for user in users) < 210


def test_an_old_entry_that_is_played_back_counts_as_expired(cache, memory, clock):
    raw = Raw(memory)
    old = raw.get(raw.written_by(lambda: cache.put(ACME, TOKENS, b"old")))
    clock.now += 2000
    raw.set(raw.written_by(lambda: cache.put(ACME, TOKENS, b"new")), old)
    with counting() as counts:
        assert cache.get(ACME, TOKENS) is None
    assert counts == {"kv_reject_expired": 1}


@pytest.mark.parametrize("skew", [-60, 60])
@pytest.mark.parametrize(("ttl", "epoch"), [(600, 900), (900, 100), (5, 20)])
def test_clocks_a_minute_apart_never_cause_a_reject(memory, ring, clock, skew, ttl, epoch):
    skewed = Clock()
    caches = [SealedCache(memory, ring, ttl=ttl, epoch=epoch, clock=c) for c in (clock, skewed)]
    with counting() as counts:
        for tick in range(700):
            clock.now += 3
            skewed.now = clock.now + skew
            for cache in caches:
                if cache.get(ACME, [tick // 400]) is None:
                    cache.put(ACME, [tick // 400], b"state")
    assert counts["kv_hit"] > 1000
    assert not [name for name in counts if "reject" in name]


def test_rotation_loses_no_hit_while_holders_are_a_step_apart(memory, ring, clock):
    stages = [ring, staged := ring.staged(), rotated := staged.rotated(), rotated.staged()]
    caches = [SealedCache(memory, stage, clock=clock) for stage in stages]
    with counting() as counts:
        for written, writer in enumerate(caches):
            writer.put(ACME, [written], b"state")
            for reader in caches[max(0, written - 1) :]:
                assert reader.get(ACME, [written]) == b"state"
    assert counts == {"kv_write": 4, "kv_hit": 13}


def test_a_rotated_ring_seals_with_its_new_secret_and_a_retired_one_forgets(memory, ring, clock):
    rotated = ring.rotated()
    old, new, retired = (
        SealedCache(memory, each, clock=clock) for each in (ring, rotated, rotated.retired())
    )
    old.put(ACME, [1], b"old")
    new.put(ACME, [2], b"new")
    with counting() as counts:
        assert old.get_many(ACME, [[1], [2]]) == [b"old", None]
        assert new.get_many(ACME, [[1], [2]]) == [b"old", b"new"]
        assert retired.get_many(ACME, [[1], [2]]) == [None, b"new"]
    assert Counter(counts) == {"kv_hit": 4, "kv_miss:unknown_key": 2}


def test_a_keyring_file_is_followed_through_rotation_damage_and_replacement(
    memory, ring, clock, tmp_path
):
    path = tmp_path / "keyring.json"
    ring.save(path)
    cache, raw = SealedCache(memory, path, clock=clock), Raw(memory)
    cache.put(ACME, [1], b"old")
    (rotated := ring.rotated()).save(path)
    key = raw.written_by(lambda: cache.put(ACME, [2], b"new"))
    assert raw.get(key)[4:12].hex() == rotated.current.id

    path.write_bytes(os.urandom(50))
    with counting() as counts:
        assert cache.get(ACME, [1]) is None
        assert cache.get_blocks(ACME, [1], block_size=1) == []
        assert cache.put(ACME, [3], b"lost") is False
    assert counts == {"kv_miss:bad_config": 2, "dropped_writes:bad_config": 1}
    with pytest.raises(ConfigError, match="damaged"):
        cache.purge(tenant="acme-corp")

    rotated.save(path)
    assert cache.get(ACME, [1]) == b"old"
    (fresh := Keyring.generate()).save(path)
    assert cache.get(ACME, [1]) is None
    cache.put(ACME, [1], b"fresh")
    assert SealedCache(memory, fresh, clock=clock).get(ACME, [1]) == b"fresh"
