"""An operator that dies right after each write that changes anything, and remembers nothing."""

import contextlib

import pytest

from devcluster import images
from kvseal_operator.cluster.api import Api, ApiError
from kvseal_operator.manifests.common import Installation
from kvseal_operator.reconcile.once import Reconciler
from tests.operator.simulated.simulation import Killed
from tests.operator.space import SID, until


def each_job_is_finished(space, finishes, entries):
    """`finishes` runs the operator until a check holds. `entries` lists the store."""

    def settled():
        status, purges = space.status, space.list("CachePurge")
        busy = status["retired"] or status["owedPurges"] or space.list("Job")
        ended = all("outcome" in purge["status"] for purge in purges)
        return status["conditions"][0]["status"] == "True" and ended and not busy

    space.apply()
    finishes(lambda: "revision" in space.status and settled())
    first = space.status
    with space.traffic():
        space.edit(model={"uri": "pvc://models/green"})
        finishes(lambda: space.revision != first["revision"]["id"] and settled())
        assert first["revision"]["id"] not in [entry[0] for entry in entries()]
        space.annotate("kvseal.io/rotate-keys", "1")
        finishes(lambda: space.status["keyId"] != first["keyId"])
        assert first["keyId"] in space.ring().keys

        space.ask()
        sealed_by_old_keys = set(entries())
        space.annotate("kvseal.io/replace-keys", "1")
        finishes(lambda: space.status["keyringId"] != first["keyringId"] and settled())
        assert sealed_by_old_keys
        assert sealed_by_old_keys.isdisjoint(entries())

        space.annotate("kvseal.io/cache-disabled", "a drill")
        finishes(lambda: not space.status["cache"]["enabled"] and settled())
        assert not space.caches()
        space.annotate("kvseal.io/cache-disabled", None)
        finishes(lambda: space.status["cache"]["enabled"] and settled())
        assert space.caches()

    purges = space.list("CachePurge")
    space.delete(SID)
    finishes(lambda: not space.get(SID))
    ended = {p["spec"]["reason"]: p["status"]["outcome"] for p in purges + space.list("CachePurge")}
    assert ended == {
        "a rollout replaced this revision": "Verified",
        "the keyring was replaced": "Verified",
        "the resource was deleted": "Verified",
    }
    assert not entries()


def test_killed_after_every_write_the_operator_still_finishes_each_job(simulated):
    deaths = []

    def die():
        # Or its pods would write entries that no later operator knows to purge.
        for deployment in simulated.list("Deployment"):
            revision = deployment["spec"]["template"]["metadata"]["labels"]["kvseal.io/revision"]
            assert revision in str(simulated.status), "a revision runs before it is on record"
        deaths.append(simulated.now)
        raise Killed

    simulated.after_write = die
    each_job_is_finished(simulated, simulated.until, simulated.entries)
    assert len(deaths) > 30


class Mortal(Api):
    def call(self, method, url, body=None, *args, **kwargs):
        answer = super().call(method, url, body, *args, **kwargs)
        sent = (body or {}).get("metadata", {}).get("resourceVersion")
        if method != "GET" and not (sent and sent == answer["metadata"]["resourceVersion"]):
            raise Killed
        return answer


@pytest.mark.wide
@pytest.mark.usefixtures("without_chart")
def test_the_same_holds_on_a_real_api_server(space):
    api = Mortal.connect(str(space.cluster.kubeconfig))

    def finishes(done):
        def one_life():
            try:
                with contextlib.suppress(Killed):
                    Reconciler(api, Installation(images.KVSEAL))((space.name, "chat"))
            except ApiError as error:
                if error.status != 409:
                    raise
            return done()

        until(one_life)

    each_job_is_finished(space, finishes, lambda: space.entries(space.store_prefix))
