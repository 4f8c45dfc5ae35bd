import pytest

from kvseal.store.connect import connect
from kvseal.store.health import fault
from tests.store.rig import counting
from tests.store.servers import cluster
from tests.support.processes import free_port


def test_a_store_that_answers_has_no_fault_and_asking_leaves_no_trace(backend, raw):
    with counting() as counts:
        assert fault(backend, "glm") is None
    assert (raw.keys(""), counts) == ([], {})


def test_a_wrong_port_is_named():
    port = free_port()
    store = connect(f"redis://127.0.0.1:{port}?timeout=30")
    assert fault(store, "glm") == f"127.0.0.1:{port}: Connection refused"


def test_a_wrong_password_and_an_acl_for_another_prefix_are_faults(own_server):
    def store(password):
        return connect(own_server.url.replace("//", f"//app:{password}@") + "?timeout=30")

    own_server("ACL", "SETUSER", "app", "on", ">right", "~kv:glm:*", "+get", "+pttl")
    assert fault(store("right"), "glm") is None
    assert "NOPERM" in fault(store("right"), "other")
    assert fault(store("hunter2"), "glm").endswith(": the server answered WRONGPASS to AUTH")


@pytest.mark.engine
@pytest.mark.wide
def test_one_lost_shard_is_named(tmp_path):
    with cluster("redis", tmp_path) as (first, lost, _):
        store = connect(f"{first.url}?timeout=30")
        assert fault(store, "glm") is None
        lost.stop()
        assert f"127.0.0.1:{lost.port}" in fault(store, "glm")
