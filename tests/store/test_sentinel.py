import socket

import pytest
import redis

from kvseal import StoreError
from tests.store.rig import ACME, TOKENS
from tests.store.servers import sentinel
from tests.support.processes import eventually, free_port

pytestmark = pytest.mark.engine


def test_the_cache_follows_a_failover_and_keeps_its_entries(flavour, tmp_path, open_cache):
    def fail_over():
        try:
            return watcher("SENTINEL", "FAILOVER", "cache")
        except redis.ResponseError:
            return False

    with sentinel(flavour, tmp_path) as (primary, replica, watcher):
        cache = open_cache(f"redis+sentinel://127.0.0.1:{watcher.port}/cache")
        assert cache.put(ACME, TOKENS, b"before")
        eventually(lambda: replica.admin.dbsize() == 1)
        eventually(fail_over)
        eventually(lambda: replica.admin.info()["role"] == "master")
        primary.stop()
        assert eventually(lambda: cache.get(ACME, TOKENS)) == b"before"
        assert cache.put(ACME, [1], b"after")
        assert len(replica.admin.keys("kv:*")) == 2
        assert cache.purge(all=True) == 2


def test_dead_and_silent_sentinels_are_passed_over(tmp_path, open_cache):
    with (
        sentinel("redis", tmp_path) as (_, _, watcher),
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        ports = (free_port(), silent.getsockname()[1], watcher.port)
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
        assert open_cache(f"redis+sentinel://{hosts}/cache?timeout=4").put(ACME, TOKENS, b"state")


def test_sentinel_has_a_login_of_its_own_and_mistakes_are_named(flavour, tmp_path, open_cache):
    with sentinel(flavour, tmp_path, "requirepass watching\n") as (primary, _, watcher):
        primary("ACL", "SETUSER", "app", "on", ">serving", "~*", "+@all")
        where, login = f"app:serving@127.0.0.1:{watcher.port}", "sentinel_password=watching"
        assert open_cache(f"redis+sentinel://{where}/cache/3?{login}").put(ACME, TOKENS, b"state")
        assert primary.admin.info("keyspace").keys() == {"db3"}
        for url, message in (
            (f"redis+sentinel://{where}/cache", "NOAUTH"),
            (f"redis+sentinel://{where}/other?{login}", "knows no service 'other'"),
            (f"redis://:watching@127.0.0.1:{watcher.port}", "is a Sentinel"),
        ):
            with pytest.raises(StoreError, match=message):
                open_cache(url).purge(all=True)
