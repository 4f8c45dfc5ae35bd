"""The layer that an engine uses."""

import io
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from kvseal import ConfigError, SealedCache, StoreError
from kvseal.core.policy import Policy, TenantPolicy
from kvseal.core.salt import Salt
from kvseal.store.backend import Found
from kvseal.store.buffers import Staging
from kvseal.store.entries import Address, Entries
from tests.store.rig import ACME, GLOBEX, TOKENS, Raw, counting
from tests.support.processes import free_port


@pytest.fixture
def live():
    return SimpleNamespace(policy=Policy())


@pytest.fixture
def entries(memory, ring, clock, live):
    return Entries(memory, ring=lambda: ring, policy=lambda: live.policy, prefix="p", clock=clock)


def addresses(ring, count, boundary=ACME):
    salt = Salt.of(boundary, ring, generation=0, bucket=7)
    return [Address(salt, boundary, b"%d" % number) for number in range(count)]


def test_count_present_gives_the_leading_run_and_opens_nothing(server, ring):
    entries = Entries.connect(
        f"{server.url}?timeout=30", ring=lambda: ring, policy=Policy, prefix="p"
    )
    a, b, c, d = addresses(ring, 4)
    assert entries.put_many([(a, b"a"), (b, b"b"), (d, b"d")]) == [True] * 3
    with counting() as counts:
        assert entries.count_present([a, b, c, d]) == 2
        assert entries.count_present([a, b, d]) == 3
        assert entries.count_present([]) == 0
    assert counts == {"kv_miss:absent": 1}
    assert entries.get_many([a, b, c, d]) == [b"a", b"b", None, b"d"]


@pytest.mark.parametrize("gap", [0, 3, 128, 499])
def test_a_run_fetches_nothing_from_beyond_a_gap_and_asks_for_little(entries, memory, ring, gap):
    wanted = addresses(ring, 500)
    entries.put_many([(one, b"block") for one in wanted if one is not wanted[gap]])
    with (
        mock.patch.object(memory, "get", wraps=memory.get) as get,
        mock.patch.object(memory, "exists", wraps=memory.exists) as exists,
        counting() as counts,
    ):
        assert len(entries.get_run(wanted)) == gap
    fetched, asked = (sum(len(call.args[0]) for call in spy.mock_calls) for spy in (get, exists))
    assert (fetched, counts["kv_miss:absent"]) == (gap, 1)
    assert asked <= max(8 * gap, 128)


def test_what_was_opened_beyond_a_damaged_entry_is_zeroed(entries, memory, ring, monkeypatch):
    wanted, opened, allocate = addresses(ring, 3), [], Staging.allocate
    damaged = Raw(memory).written_by(lambda: entries.put_many([(wanted[1], b"b")]))
    Raw(memory).set(damaged, b"damaged")
    entries.put_many([(wanted[0], b"a"), (wanted[2], b"c")])
    monkeypatch.setattr(Staging, "allocate", lambda *it: opened.append(allocate(*it)) or opened[-1])
    with counting() as counts:
        assert entries.get_run(wanted) == [b"a"]
    assert (opened, counts) == ([b"a", b"\0"], {"kv_hit": 1, "kv_reject_mismatch": 1})


def test_which_present_sees_past_a_gap_and_counts_nothing(entries, ring):
    a, b, c = addresses(ring, 3)
    entries.put_many([(a, b"a"), (c, b"c")])
    with counting() as counts:
        assert entries.which_present([a, b, c]) == [True, False, True]
        assert entries.which_present([]) == []
    assert counts == {}


def test_a_lookup_in_a_dead_store_is_a_counted_miss(ring):
    url = f"redis://127.0.0.1:{free_port()}"
    entries = Entries.connect(url, ring=lambda: ring, policy=Policy, prefix="p")
    with counting() as counts:
        assert entries.count_present(addresses(ring, 3)) == 0
        assert entries.which_present(addresses(ring, 3)) == [False] * 3
    assert counts == {"kv_miss:store_fault": 1}


@pytest.mark.parametrize(
    ("age", "counter"),
    [
        (899, "kv_hit"),
        (900, "kv_miss:just_expired"),
        (1020, "kv_miss:just_expired"),
        (1021, "kv_reject_expired"),
    ],
)
def test_an_entry_that_the_store_kept_too_long_is_not_served(
    entries, memory, ring, clock, age, counter
):
    [address], raw = addresses(ring, 1), Raw(memory)
    key = raw.written_by(lambda: entries.put_many([(address, b"state")]))
    raw.set(key, raw.get(key), ttl=10**6)
    clock.now += age
    with counting() as counts:
        assert entries.get_many([address]) == [b"state" if counter == "kv_hit" else None]
    assert counts == {counter: 1}


def test_a_shortened_epoch_ends_entries_that_would_outlive_it(entries, ring, live):
    [address] = addresses(ring, 1)
    entries.put_many([(address, b"state")])
    live.policy = Policy(epoch=60)
    with counting() as counts:
        assert entries.get_many([address]) == [None]
    assert counts == {"kv_miss:old_policy": 1}


@pytest.mark.parametrize(
    ("policy", "reason", "spares_others"),
    [
        (Policy(generation=1), "old_policy", False),
        (Policy(enabled=False), "disabled", False),
        (Policy(tenants={ACME.tenant: TenantPolicy(generation=1)}), "old_policy", True),
        (Policy(tenants={ACME.tenant: TenantPolicy(cache=False)}), "disabled", True),
        (Policy(tenants={ACME.tenant: TenantPolicy(blocked=True)}), "disabled", True),
    ],
)
def test_the_policy_keeps_work_in_flight_from_the_store(
    entries, memory, ring, live, policy, reason, spares_others
):
    (stored, late), [other] = addresses(ring, 2), addresses(ring, 1, GLOBEX)
    entries.put_many([(stored, b"stored"), (other, b"other")])
    live.policy = policy
    with counting() as counts:
        assert entries.get_many([stored]) == [None]
        assert entries.count_present([stored]) == 0
        assert entries.put_many([(late, b"late")]) == [False]
    assert counts == {f"kv_miss:{reason}": 2, f"dropped_writes:{reason}": 1}
    assert len(Raw(memory).keys()) == 2
    assert entries.which_present([stored, other]) == [False, spares_others]
    assert entries.get_many([stored, other]) == [None, b"other" if spares_others else None]


def test_provenance_is_bound_even_under_the_same_salt(entries, ring):
    [address] = addresses(ring, 1)
    entries.put_many([(address, b"state")])
    for field in ("model", "weights", "tokenizer", "revision", "region", "zone"):
        other = replace(address, provenance=replace(ACME, **{field: "other"}))
        with counting() as counts:
            assert entries.get_many([other]) == [None]
        assert counts == {"kv_miss:absent": 1}


def test_a_damaged_mounted_file_is_a_counted_miss(memory, ring):
    def damaged():
        raise ConfigError("damaged")

    entries = Entries(memory, ring=damaged, policy=Policy, prefix="p")
    [address] = addresses(ring, 1)
    with counting() as counts:
        assert entries.put_many([(address, b"state")]) == [False]
        assert entries.get_many([address]) == [None]
        assert entries.count_present([address]) == 0
    assert counts == {"kv_miss:bad_config": 2, "dropped_writes:bad_config": 1}


class Dictionary:
    """A back end written from the guide alone."""

    def __init__(self):
        self.values = {}

    def get(self, wanted):
        return [
            Found(reader(len(self.values[key]), io.BytesIO(self.values[key]).read))
            if key in self.values
            else None
            for key, reader in wanted
        ]

    def exists(self, keys):
        return [key in self.values for key in keys]

    def put(self, items, ttl):
        self.values |= {key: bytes(value) for key, value in items}
        return [True] * len(items)

    def touch(self, ttls, hits, hits_ttl):
        for key, count in hits.items():
            self.values[key] = b"%d" % (int(self.values.get(key, 0)) + count)

    def scan(self, start):
        yield [key for key in self.values if key.startswith(start)]

    def delete(self, keys):
        return len([self.values.pop(key) for key in keys])

    def close(self):
        pass


def test_another_service_needs_only_the_protocol(ring, clock):
    cache = SealedCache(Dictionary(), ring, clock=clock)
    assert cache.put(ACME, TOKENS, b"state")
    assert cache.get_many(ACME, [TOKENS, [1]]) == [b"state", None]
    assert cache.top_tenants() == [(cache.tenant_label(ACME.tenant), 1)]
    assert cache.purge(tenant=ACME.tenant) == 1


def test_whatever_a_back_end_raises_is_contained_and_not_quoted(ring, clock, caplog):
    def fail(*arguments):
        raise RuntimeError("https://user:hunter2@kv.example")

    backend = Dictionary()
    cache = SealedCache(backend, ring, clock=clock)
    cache.put(ACME, TOKENS, b"state")
    backend.touch = fail
    assert cache.get(ACME, TOKENS) == b"state"
    backend.get = backend.put = backend.scan = fail
    with counting() as counts:
        assert cache.get(ACME, TOKENS) is None
        assert cache.put(ACME, TOKENS, b"state") is False
    assert counts == {"kv_miss:store_fault": 1, "dropped_writes:store_fault": 1}
    assert "RuntimeError" in caplog.text
    assert "hunter2" not in caplog.text
    with pytest.raises(StoreError, match=r"did not finish.*RuntimeError$"):
        cache.purge(all=True)
