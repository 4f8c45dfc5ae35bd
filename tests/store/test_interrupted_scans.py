"""A scan counts only if one server answered all of it: another would take its cursor and skip."""

import pytest

from kvseal import StoreError
from kvseal.core.address import Keyspace
from kvseal.store.connect import connect
from kvseal.store.purge import purge
from kvseal.store.scan import scan
from kvseal.store.usage import top_tenants
from tests.store.rig import ACME, TOKENS
from tests.store.servers import Address, Server, cluster, sentinel
from tests.support.processes import eventually, free_port

pytestmark = pytest.mark.engine

GLM = Keyspace("glm")
SCANNERS = {
    "purge": lambda backend: purge(backend, GLM),
    "scan": lambda backend: scan(backend, GLM, ttl=600),
    "top": lambda backend: top_tenants(backend, GLM, 10),
}


def crowd(server, tag=""):
    """Several pages of another program's keys, so that a scan finds nothing and looks clean."""
    server.admin.mset({f"{tag}other:{number}": "" for number in range(3000)})


def interrupted(url, interruption):
    """A back end whose first scan meets `interruption` after its first page."""
    backend = connect(f"{url}?timeout=30")
    pages, pending = backend.scan, [interruption]

    def interrupted_pages(start):
        for page in pages(start):
            yield page
            if pending:
                pending.pop()()

    backend.scan = interrupted_pages
    return backend


def restart(server):
    # Redis refuses while the save that fed a new replica has yet to end.
    eventually(lambda: not server.admin.info("persistence")["rdb_bgsave_in_progress"])
    server("SAVE")
    server.stop()
    server.start()
    eventually(lambda: not server.admin.info("persistence")["loading"])


@pytest.mark.parametrize("scanner", SCANNERS)
def test_a_scan_that_a_restart_cut_in_two_does_not_count(own_server, scanner):
    crowd(own_server)
    backend = interrupted(own_server.url, lambda: restart(own_server))
    with pytest.raises(StoreError, match=f"127.0.0.1:{own_server.port}: "):
        SCANNERS[scanner](backend)
    assert not SCANNERS["purge"](backend)


def test_a_purge_is_not_verified_across_a_failover_behind_one_address(tmp_path, open_cache):
    def fail_over():
        replica("REPLICAOF", "NO", "ONE")
        address.server = replica
        primary.stop()

    with (
        Server("redis", tmp_path) as primary,
        Server("redis", tmp_path, "--replicaof", "127.0.0.1", primary.port) as replica,
        Address(primary) as address,
    ):
        crowd(primary)
        assert open_cache(address.url).put(ACME, TOKENS, b"state")
        eventually(lambda: replica.admin.info("keyspace").get("db0", {}).get("keys") == 3001)
        backend = interrupted(address.url, fail_over)
        with pytest.raises(StoreError, match="did not finish"):
            purge(backend, GLM)
        purge(backend, GLM)
        assert replica.admin.keys("kv:*") == []


def test_a_purge_goes_where_the_address_leads_now(server, own_server, open_cache):
    with Address(server) as address:
        cache = open_cache(address.url)
        assert cache.put(ACME, TOKENS, b"on the former server")
        assert open_cache(own_server.url).put(ACME, TOKENS, b"on the present one")
        address.server = own_server
        assert cache.purge(all=True) == 1
        assert own_server.admin.dbsize() == 0


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_scan_of_a_server_that_was_a_replica_for_a_part_of_it_does_not_count(
    server, own_server, when
):
    """The connection survives, and the address leads to a primary before and after."""

    def demote():
        own_server("REPLICAOF", "127.0.0.1", free_port())

    def swap_roles():
        address.server = server
        demote() if when == "during" else own_server("REPLICAOF", "NO", "ONE")

    crowd(own_server)
    with Address(server) as address:
        backend = interrupted(address.url, swap_roles)
        backend.exists(["an idle connection to a primary"])
        address.server = own_server
        if when == "before":
            demote()
        with pytest.raises(StoreError, match="is a replica"):
            purge(backend, GLM)


def test_a_restart_that_sentinel_did_not_notice_spoils_a_scan(tmp_path):
    with sentinel("redis", tmp_path) as (primary, _, watcher):
        crowd(primary)
        url = f"redis+sentinel://127.0.0.1:{watcher.port}/cache"
        with pytest.raises(StoreError, match=f"127.0.0.1:{primary.port}: "):
            purge(interrupted(url, lambda: restart(primary)), GLM)


def test_a_restart_of_any_shard_spoils_a_scan_even_if_its_own_part_is_done(tmp_path):
    with cluster("redis", tmp_path) as shards:
        crowd(shards[1], tag="{c}")
        for shard in shards[:2]:
            backend = interrupted(shards[2].url, lambda shard=shard: restart(shard))
            with pytest.raises(StoreError, match=f"127.0.0.1:{shard.port}: "):
                purge(backend, GLM)
