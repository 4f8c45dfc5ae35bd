"""A purge is not done while a failover could bring its entries back."""

import pytest

from kvseal import StoreError
from kvseal.store.redis import backend
from tests.store.rig import ACME, TOKENS
from tests.store.servers import Server
from tests.support.processes import eventually

pytestmark = pytest.mark.engine


@pytest.fixture
def replica(own_server, tmp_path):
    with Server("redis", tmp_path, "--replicaof", "127.0.0.1", own_server.port) as started:
        eventually(lambda: own_server("ROLE")[2])
        yield started


@pytest.mark.parametrize("may_ask", [True, False])
def test_a_purge_waits_for_a_replica_unless_its_user_may_not_ask_about_them(
    own_server, replica, open_cache, monkeypatch, may_ask
):
    own_server("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all", *["-role"] * (not may_ask))
    cache = open_cache(own_server.url.replace("//", "//app:secret@"))
    assert cache.put(ACME, TOKENS, b"state")
    eventually(lambda: replica.admin.dbsize() == 1)
    with replica.frozen(), monkeypatch.context() as patch:
        # With the 30 s of the URL, that is no patience at all.
        patch.setattr(backend, "REPLICA_SECONDS", -30)
        if may_ask:
            with pytest.raises(StoreError, match="after deleting 1: 1 of the replicas of"):
                cache.purge(all=True)
        else:
            assert cache.purge(all=True) == 1
    if may_ask:
        assert cache.purge(all=True) == 0
        assert replica.admin.dbsize() == 0
