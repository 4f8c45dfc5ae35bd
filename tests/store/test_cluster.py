import pytest

from kvseal import StoreError
from kvseal.store.connect import connect
from tests.store.rig import ACME, GLOBEX, TOKENS, counting
from tests.store.servers import FLAVOURS, cluster
from tests.support.processes import eventually

ITEMS = [([number], b"%d" % number) for number in range(200)]
PROMPTS, PAYLOADS = map(list, zip(*ITEMS, strict=True))

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module", params=FLAVOURS)
def started(request, tmp_path_factory):
    with cluster(request.param, tmp_path_factory.mktemp("cluster")) as servers:
        yield servers


@pytest.fixture
def shards(started):
    for shard in started:
        shard.admin.flushall()
    return started


def test_batches_blocks_counts_and_purges_span_the_shards(shards, open_cache, caplog):
    cache = open_cache(shards[0].url)
    assert all(cache.put_many(ACME, ITEMS))
    assert all(cache.put_blocks(GLOBEX, range(200), PAYLOADS, block_size=1))
    assert all(shard.admin.dbsize() > 50 for shard in shards)
    assert cache.get_many(ACME, PROMPTS) == PAYLOADS
    assert cache.top_tenants() == [(cache.tenant_label(ACME.tenant), 200)]
    assert cache.purge(tenant=ACME.tenant) == 200
    assert sum(shard.admin.dbsize() for shard in shards) == 200
    assert cache.get_blocks(GLOBEX, range(300), block_size=1) == PAYLOADS
    assert not any("errorstat_MOVED" in shard.admin.info("errorstats") for shard in shards)
    assert not caplog.records


def test_a_prefix_in_braces_does_not_pin_keys_to_one_shard(shards, open_cache):
    assert all(open_cache(shards[0].url, prefix="{glm}").put_many(ACME, ITEMS))
    assert all(shard.admin.dbsize() for shard in shards)


def test_an_entry_is_followed_while_its_slot_moves_and_a_purge_waits(shards, open_cache):
    cache = open_cache(shards[0].url)
    cache.put(ACME, TOKENS, b"state")
    [source] = [shard for shard in shards if shard.admin.dbsize()]
    target = next(shard for shard in shards if shard is not source)
    [key] = source.admin.keys()
    slot, target_id = source("CLUSTER", "KEYSLOT", key), target("CLUSTER", "MYID")
    target("CLUSTER", "SETSLOT", slot, "IMPORTING", source("CLUSTER", "MYID"))
    source("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    source("MIGRATE", "127.0.0.1", target.port, key, 0, 30_000)

    assert cache.get(ACME, TOKENS) == b"state"
    assert cache.put(ACME, TOKENS, b"newer")
    stale = open_cache(shards[0].url)
    assert stale.get(ACME, TOKENS) == b"newer"
    with pytest.raises(StoreError, match="moving slots"):
        cache.purge(all=True)

    for shard in (target, *shards):
        shard("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    assert stale.get(ACME, TOKENS) == b"newer"
    assert cache.purge(all=True) == 1


def test_a_scan_fails_if_a_slot_changed_hands_while_it_ran(tmp_path):
    with cluster("redis", tmp_path) as (first, second, _):
        pages = connect(f"{first.url}?timeout=30").scan("kv:")
        next(pages)
        first("CLUSTER", "SETSLOT", 7, "NODE", second("CLUSTER", "MYID"))
        with pytest.raises(StoreError, match="changed during the scan"):
            list(pages)


def test_a_lost_shard_hides_only_its_own_keys_until_its_replica_takes_over(
    flavour, tmp_path, open_cache
):
    def purged():
        try:
            return cache.purge(all=True)
        except StoreError:
            return False

    with cluster(flavour, tmp_path, replica=True) as (lost, *others, replica):
        cache = open_cache(lost.url)
        assert all(cache.put_many(ACME, ITEMS))
        held = lost.admin.dbsize()
        eventually(lambda: replica.admin.dbsize() == held)
        lost.stop()
        with counting() as counts:
            cache.get_many(ACME, PROMPTS)
        assert counts == {"kv_hit": 200 - held, "kv_miss:store_fault": held}
        with pytest.raises(StoreError, match="did not finish"):
            cache.purge(tenant=GLOBEX.tenant)

        replica("CLUSTER", "FAILOVER", "TAKEOVER")
        eventually(lambda: cache.get_many(ACME, PROMPTS) == PAYLOADS)
        assert eventually(purged) == 200

        for shard in (*others, replica):
            shard("CLUSTER", "DELSLOTS", 16383)
        with pytest.raises(StoreError, match="slots have no server"):
            cache.purge(all=True)
