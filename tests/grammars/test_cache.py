import threading

import pytest

from kvseal import Keyring
from kvseal.core.policy import TenantPolicy
from kvseal.engines.grammars.cache import ENTRY_BYTES
from kvseal.engines.grammars.compiling import Compilations, Compiled
from tests.grammars.rig import EPOCH, cache_under, holder, snapshot

ENDINGS = {
    "purge": snapshot(generation=1),
    "tenant's purge": snapshot(tenants={"acme": TenantPolicy(generation=1)}),
    "switch": snapshot(enabled=False),
    "blocked": snapshot(tenants={"acme": TenantPolicy(blocked=True)}),
    "epoch": snapshot(epoch_number=EPOCH + 1),
    "new identity key": snapshot(ring=Keyring.generate()),
    "unreadable keyring": snapshot(ring=None),
    "immediate scrub": snapshot(scrub="Immediate"),
}


def test_only_its_own_boundary_finds_an_entry():
    cache = cache_under()
    cache.put(holder(), "schema", "compiled", 1)
    assert cache.get(holder(), "schema") == "compiled"
    assert cache.get(holder(bucket=EPOCH + 1), "schema") == "compiled"
    for other in (holder("zephyr"), holder(user="ann"), holder(generation=1)):
        assert cache.get(other, "schema") is None


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_entry_ends_with_its_boundarys_blocks_and_none_is_kept_after(ending):
    cache = cache_under()
    cache.put(holder(), "schema", "compiled", 1)
    cache.follow(snapshot())
    assert len(cache) == 1
    cache.follow(ENDINGS[ending])
    assert len(cache) == 0
    cache.put(holder(), "schema", "compiled", 1)
    assert len(cache) == 0


def test_a_tenants_purge_leaves_the_others_entries():
    cache = cache_under()
    cache.put(holder("zephyr"), "schema", "compiled", 1)
    cache.follow(ENDINGS["tenant's purge"])
    assert cache.get(holder("zephyr"), "schema")


def test_a_salt_whose_epoch_is_over_gets_no_hit():
    cache = cache_under()
    cache.put(holder(), "schema", "compiled", 1)
    assert cache.get(holder(bucket=EPOCH - 1), "schema") is None


def test_an_entry_ends_once_it_has_gone_unused_for_the_ttl():
    now = 0
    cache = cache_under(clock=lambda: now, ttl=10)
    for key in ("used", "unused"):
        cache.put(holder(), key, "compiled", 1)
    now = 9
    assert cache.get(holder(), "used")
    for now, left in ((10, 1), (18, 1), (19, 0)):  # noqa: B007 - the clock reads it
        cache.follow(snapshot(ttl=10))
        assert len(cache) == left


def test_a_flood_from_many_boundaries_of_one_tenant_evicts_only_that_tenants_entries():
    cache = cache_under(max_bytes=10 * ENTRY_BYTES)
    for key in range(5):
        cache.put(holder("zephyr"), key, "compiled", 0)
    for user in range(100):
        cache.put(holder(user=user), "schema", "compiled", 0)
    cache.put(holder(), "large", "compiled", 8 * ENTRY_BYTES)
    assert len(cache) <= 10
    assert all(cache.get(holder("zephyr"), key) for key in range(5))


def test_a_tenant_that_has_filled_the_cache_gives_way_to_another():
    cache = cache_under(max_bytes=10 * ENTRY_BYTES)
    for tenant in ("acme", "zephyr"):
        for key in range(10):
            cache.put(holder(tenant), key, "compiled", 0)
    for tenant in ("acme", "zephyr"):
        assert [key for key in range(10) if cache.get(holder(tenant), key)] == [5, 6, 7, 8, 9]


class Compiler:
    def __init__(self, **policy):
        self.compilations = Compilations(cache_under(**policy))
        self.count, self.may_go = 0, threading.Event()

    def matcher(self, who, slow=False):
        def build():
            assert not slow or self.may_go.wait(60)
            self.count += 1
            return Compiled("compiled", 1)

        return self.compilations.matcher(who, "schema", build, lambda source: [source])


def test_a_repeat_is_ready_at_once_with_a_matcher_of_its_own():
    compiler = Compiler()
    first = compiler.matcher(holder()).result()
    again = compiler.matcher(holder()).result(timeout=0)
    assert (again, compiler.count) == (first, 1)
    assert again is not first
    compiler.matcher(holder("zephyr")).result()
    assert compiler.count == 2


def test_no_tenant_waits_for_anothers_compilation():
    compiler = Compiler()
    slow = [compiler.matcher(holder(user=user), slow=True) for user in range(50)]
    try:
        assert compiler.matcher(holder("zephyr")).result(timeout=30)
    finally:
        compiler.may_go.set()
    assert all(one.result() for one in slow)


def test_with_the_cache_off_a_requests_sequences_still_compile_once():
    compiler = Compiler(enabled=False)
    sequences = [compiler.matcher(holder(), slow=True) for _ in range(50)]
    compiler.may_go.set()
    assert all(one.result() for one in sequences)
    assert (compiler.count, len(compiler.compilations.cache)) == (1, 0)
