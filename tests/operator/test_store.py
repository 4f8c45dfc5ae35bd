"""The store: what status says of it, and how a Job reaches it."""

import pytest
from prometheus_client import REGISTRY

from kvseal_operator.reconcile import metrics
from tests.operator.space import SHARED_STORE, SID

WRONG = "redis://kv-store.default:6378"
PRIVATE = "rediss://private?ssl_ca_certs=/certs/ca.pem&password_file=%2Flogin%2Fpassword"


@pytest.fixture
def space(simulated):
    return simulated


def events(space, reason):
    return [event for event in space.list("Event") if event["reason"] == reason]


def test_a_store_that_has_never_answered_is_a_warning_and_one_event(space):
    space.deploy()
    space.node.stores_down.add(WRONG)
    space.edit(cache={"store": {"url": WRONG}})
    assert "never answered (connection refused)" in space.reaches("Ready", "StoreNeverAnswered")
    space.run(90)
    space.start_operator(space.installation)
    space.run(5)
    assert [event["type"] for event in events(space, "StoreNeverAnswered")] == ["Warning"]
    assert "Store: has never answered" in " ".join(space.plugin("status", "chat").split())

    space.node.stores_down.clear()
    space.reaches("Ready", "Serving")
    assert space.status["store"] == {"state": "Answering"}


def test_an_outage_is_not_taken_for_a_wrong_address_even_by_a_new_pod(space):
    space.deploy()
    space.node.stores_down.add(SHARED_STORE)
    space.reaches("Ready", "StoreFailing")
    space.plugin("restart", "chat", "--wait")
    assert space.status["store"] == {"state": "Failing", "error": "connection refused"}
    assert not events(space, "StoreNeverAnswered")


def test_a_store_that_the_model_cannot_use_is_no_obstacle_and_status_says_why(space):
    space.deploy()
    space.edit(engine={"args": ["--runner=pooling"]})
    assert "unused: this is a pooling model" in space.reaches("Ready", "StoreUnused")
    assert "Store: is left unused" in " ".join(space.plugin("status", "chat").split())
    space.edit(engine={"args": []})
    space.reaches("Ready", "Serving")
    assert space.status["store"] == {"state": "Answering"}


def test_with_no_store_status_speaks_of_none(space):
    assert "store" not in space.deploy(cache={"store": None})
    assert "Store" not in space.plugin("status", "chat")


@pytest.mark.parametrize("down", [set(), {SHARED_STORE}])
def test_status_is_not_written_while_requests_come_and_nothing_else_changes(space, down):
    space.node.stores_down |= down
    space.deploy()
    with space.traffic():
        space.run(35)
        before = space.get(SID)
        space.run(120)
    assert space.get(SID) == before


@pytest.mark.parametrize("store", [{"url": PRIVATE}, {"url": None, "secretName": "store"}])
def test_a_purge_gets_the_files_that_the_url_names_after_the_spec_has_dropped_them(space, store):
    space.put_secret("store", {"url": PRIVATE})
    names = ("certs", "login", "log")
    for name in names:
        space.put_secret(name, {"file": "x"})
    volumes = [{"name": name, "secret": {"secretName": name}} for name in names]
    space.deploy(
        cache={"store": store},
        podTemplate={"spec": {"volumes": volumes}},
        engine={"volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in names]},
    )
    space.apply()
    (job,) = space.until(lambda: [j for j in space.list("Job") if "purge" in j["metadata"]["name"]])
    pod = job["spec"]["template"]["spec"]
    assert [volume for volume in pod["volumes"] if "secret" in volume] == volumes[:2]
    assert pod["containers"][0]["volumeMounts"][1:] == [
        {"name": name, "mountPath": f"/{name}", "readOnly": True} for name in names[:2]
    ]
    space.until(lambda: not space.status["retired"] and not space.status["storeFiles"])


def test_an_unverified_purge_names_its_resource_in_a_metric_that_outlives_it(space):
    def last_unverified():
        labels = {"namespace": space.name, "resource": "chat"}
        return REGISTRY.get_sample_value(
            "kvseal_operator_purge_unverified_timestamp_seconds", labels
        )

    metrics.UNVERIFIED.clear()
    space.deploy()
    space.purge(all=True)
    space.ended_purge(all=True)
    assert last_unverified() is None
    space.node.stores_down.add(SHARED_STORE)
    deleted = space.now.timestamp()
    space.delete(SID)
    space.until(lambda: not space.get(SID))
    space.run(5)
    assert deleted < last_unverified() < space.now.timestamp()
