"""`engine.nodes`: replicas of several pods."""

import contextlib
from datetime import timedelta
from http.client import HTTPConnection

import pytest

from kvseal.engines.launch import last_scrub
from kvseal_operator.api import names, review
from kvseal_operator.api.status import CacheStatus
from kvseal_operator.cluster.switch import still_caching
from kvseal_operator.manifests import replica
from kvseal_operator.manifests.common import Installation
from kvseal_operator.plan.observed import is_leaving, is_ready, label, name_of, orphans
from kvseal_operator.plan.preview import children, effect
from kvseal_operator.plan.stopped import as_stopped
from tests.operator.space import KEYS, SID, merged
from tests.operator.test_gate_fields import resource
from tests.operator.test_report import gaps, report

TWO = {"engine": {"nodes": 2, "args": ["--tensor-parallel-size=2"]}}


def on_two(**spec):
    return merged(TWO, spec)


def workers(space):
    return [pod for pod in space.list("Pod") if label(pod, names.WORKER_OF)]


def is_a_leaders(child):
    return any(owner["kind"] == "Pod" for owner in child["metadata"].get("ownerReferences", ()))


def policies(space):
    return sorted(name_of(one) for one in space.list("NetworkPolicy") if label(one, names.REPLICA))


def whole(space, count):
    """Wait until there are just so many replicas, each complete, and nothing of any other."""

    def check():
        leaders = sorted(map(name_of, space.pods()))
        assert sorted(map(name_of, workers(space))) == [f"{name}-1" for name in leaders]
        assert policies(space) == leaders
        for kind in replica.OWNED_KINDS:
            owned = filter(is_a_leaders, space.list(kind))
            assert sorted(map(name_of, owned)) == leaders
        return len(leaders) == count and all(map(is_ready, space.pods())) and leaders

    return space.until(check)


def worker_of(simulated):
    (worker,) = simulated.node.workers.values()
    return worker


def overdue_purge(simulated):
    """The status of a purge that has waited for its pods for as long as it may."""
    simulated.purge(tenant="acme")
    for minutes in (0, 5, 2):
        simulated.run(4)
        assert "outcome" not in simulated.get("CachePurge", "asked")["status"]
        simulated.now += timedelta(minutes=minutes)
    return simulated.ended_purge(tenant="acme")


def test_a_worker_is_its_leaders_engine_with_no_gate_and_no_secret_of_the_gates(simulated):
    simulated.deploy(**TWO)
    (leader,), (worker,) = simulated.pods(), workers(simulated)
    (engine,), leaders = worker["spec"]["containers"], leader["spec"]["containers"][0]
    assert [engine[key] for key in ("image", "command")] == [leaders["image"], leaders["command"]]
    differing = {one["name"]: one for one in engine["env"] if one not in leaders["env"]}
    assert differing.keys() == {"KVSEAL_NODE_RANK", "KVSEAL_LEADER"}
    finds = simulated.get("Service", differing["KVSEAL_LEADER"]["value"])["spec"]["selector"]
    assert finds.items() <= leader["metadata"]["labels"].items()
    assert not finds.items() <= worker["metadata"]["labels"].items()

    secrets = [one["secret"]["secretName"] for one in worker["spec"]["volumes"] if "secret" in one]
    assert secrets == ["chat-keyring"]
    assert leader["metadata"]["annotations"][names.ADMIN_TOKEN] not in str(worker)
    assert names.NAME not in worker["metadata"]["labels"]
    assert (simulated.status["replicas"], simulated.status["readyReplicas"]) == (1, 1)


def test_no_pod_of_a_replica_can_start_before_its_network_policy_exists(simulated):
    simulated.server.refusals["NetworkPolicy"] = "network policies are forbidden here"
    simulated.apply(**TWO)
    assert "forbidden here" in simulated.reaches("Stalled", "ChildRefused")
    simulated.run(10)
    assert (list(map(replica.is_held, simulated.pods())), workers(simulated)) == ([True], [])
    simulated.server.refusals.clear()
    simulated.ready()


def test_the_ranks_ports_are_open_to_the_replicas_own_pods_alone(simulated):
    simulated.deploy(**on_two(replicas=2))
    name, _ = whole(simulated, 2)
    own = {"matchLabels": {names.REPLICA: name}}
    chosen = simulated.list("Pod", labelSelector=f"{names.REPLICA}={name}")
    assert sorted(map(name_of, chosen)) == [name, f"{name}-1"]
    spec = simulated.get("NetworkPolicy", name)["spec"]
    gates = {"ports": [{"port": 8000}, {"port": 8001}, {"port": 8002}]}
    assert (spec["podSelector"], spec["ingress"]) == (
        own,
        [{"from": [{"podSelector": own}]}, gates],
    )

    simulated.edit(networkPolicy={"clients": [{"podSelector": {}}]})
    simulated.ready()
    assert gates not in simulated.get("NetworkPolicy", name)["spec"]["ingress"]


def test_a_replicas_network_policy_outlasts_a_leader_that_is_deleted_by_force(simulated):
    simulated.deploy(**TWO)
    (leader,), worker = simulated.pods(), worker_of(simulated)
    worker.in_flight.append(worker.entry("acme", "a rank that still runs"))
    name = name_of(leader)
    uid = simulated.get("NetworkPolicy", name)["metadata"]["uid"]
    simulated.server.delete(leader)
    simulated.run(5)
    assert simulated.get("NetworkPolicy", name)["metadata"]["uid"] == uid
    simulated.delete("NetworkPolicy", name)
    simulated.run(2)
    assert name in policies(simulated)
    worker.in_flight.clear()
    assert name not in whole(simulated, 1)


def test_it_outlasts_a_resource_that_goes_before_its_pods_and_then_goes_too(simulated):
    simulated.deploy(**TWO)
    (worker := worker_of(simulated)).in_flight.append(worker.entry("acme", "it still runs"))
    (name,) = policies(simulated)
    simulated.delete(SID)
    simulated.patch(SID, "chat", {"metadata": {"finalizers": []}})
    simulated.run(10)
    assert (simulated.get(SID), simulated.pods(), policies(simulated)) == (None, [], [name])
    worker.in_flight.clear()
    simulated.until(lambda: not policies(simulated))


def test_scaling_counts_whole_replicas(simulated):
    simulated.deploy(**on_two(replicas=3))
    whole(simulated, 3)
    simulated.edit(replicas=1)
    whole(simulated, 1)
    assert simulated.ready()["replicas"] == 1


def test_a_lost_worker_has_its_replica_replaced_while_the_other_serves(simulated):
    simulated.deploy(**on_two(replicas=2))
    struck, spared = whole(simulated, 2)
    with simulated.traffic():
        simulated.delete("Pod", f"{struck}-1")
        simulated.until(lambda: not simulated.get("Pod", struck))
        assert spared in whole(simulated, 2)
    assert [line["details"]["leader"] for line in simulated.audit("ReplicaReplaced")] == [struck]


def test_a_leader_that_has_failed_for_good_keeps_no_workers(simulated):
    simulated.deploy(**TWO)
    (leader,) = simulated.pods()
    simulated.server.replace(merged(leader, {"status": {"phase": "Failed"}}))
    simulated.until(lambda: not simulated.get("Pod", f"{name_of(leader)}-1"))


@pytest.mark.parametrize("rollout", [{}, {"maxSurge": 0, "maxUnavailable": 1}, {"canary": True}])
def test_each_leader_of_a_rollout_gets_workers_of_its_own_revision(simulated, rollout):
    old = simulated.deploy(**on_two(replicas=2, rollout=rollout))["revision"]["id"]
    with simulated.traffic():
        simulated.edit(model={"uri": "pvc://models/green"})
        if rollout.get("canary"):
            simulated.reaches("Reconciling", "CanaryHeld")
            stable = next(pod for pod in simulated.pods() if label(pod, names.REVISION) == old)
            simulated.delete("Pod", name_of(stable))
            simulated.until(lambda: not simulated.get("Pod", name_of(stable)))
            whole(simulated, 3)
        else:
            simulated.ended_purge(revision=old)
            whole(simulated, 2)
    for worker in workers(simulated):
        leader = simulated.get("Pod", label(worker, names.WORKER_OF))
        assert label(worker, names.REVISION) == label(leader, names.REVISION)


def test_a_swaps_purge_waits_for_a_worker_that_outlives_its_leader(simulated):
    old = simulated.deploy(**TWO)["revision"]["id"]
    simulated.warmed()
    (lingering := worker_of(simulated)).in_flight.append(lingering.entry("acme", "a save"))
    simulated.edit(model={"uri": "pvc://models/green"})
    simulated.until(
        lambda: [label(pod, names.REVISION) != old for pod in simulated.pods()] == [True]
    )
    simulated.run(20)
    assert not [one for one in simulated.list("CachePurge") if "outcome" in one["status"]]
    lingering.in_flight.clear()
    assert simulated.ended_purge(revision=old)["outcome"] == "Verified"


@pytest.mark.parametrize(("worker_zeroes", "counts"), [(True, (2, 4)), (False, (1, 2))])
def test_a_swaps_purge_counts_what_each_pod_zeroed_as_it_stopped(simulated, worker_zeroes, counts):
    old = simulated.deploy(**TWO)["revision"]["id"]
    simulated.warmed(), simulated.warmed("zephyr")
    worker_of(simulated).scrubbing = worker_zeroes
    simulated.edit(model={"uri": "pvc://models/green"})
    simulated.until(lambda: simulated.status["stoppedPods"])
    simulated.start_operator(simulated.installation)
    done = simulated.ended_purge(revision=old)
    assert (done["outcome"], done["podsConfirmed"], done["blocksZeroed"]) == ("Verified", *counts)
    assert ("-1 stopped without confirming" in done["message"]) != worker_zeroes
    simulated.until(lambda: not simulated.status["stoppedPods"])


def ended(blocks):
    words = "killed" if blocks is None else last_scrub.WORDS.format(blocks)
    return {"terminated": {"message": words}}


@pytest.mark.parametrize(
    ("state", "before", "blocks"),
    [
        (ended(0), ended(3), 3),
        ({"waiting": {}}, ended(3), 3),
        (ended(3), ended(None), 3),
        (ended(None), ended(3), None),
        ({"running": {}}, ended(3), None),
        ({"waiting": {}}, {}, None),
    ],
)
def test_a_pod_confirms_only_if_its_last_run_zeroed_and_no_other_can_follow(state, before, blocks):
    meta = {"name": "pod", "labels": {names.REVISION: "old"}}
    status = {"containerStatuses": [{"name": "engine", "state": state, "lastState": before}]}
    assert not as_stopped({"metadata": meta, "status": status})
    found = as_stopped({"metadata": meta | {"deletionTimestamp": ""}, "status": status})
    assert (found and found.blocks_zeroed) == blocks
    assert bool(found) == ("terminated" in state or blocks is not None)


def test_the_report_lists_each_worker_and_says_which_nobody_answers_for(simulated):
    key = simulated.deploy(**TWO)["keyId"]
    (name,), worker = whole(simulated, 1), worker_of(simulated)
    listed = report(simulated, "--no-scan")["pods"]
    seen = [
        (pod["name"], pod.get("workerOf"), pod["keyId"], pod["followsPolicy"]) for pod in listed
    ]
    assert seen == [(name, None, key, True), (worker.name, name, key, True)]
    own = report(simulated, "--no-scan", "--tenant=acme")["pods"]
    assert [(pod["name"], pod.get("workerOf")) for pod in own] == [("1", None), ("2", "1")]
    simulated.server.delete(simulated.get("Pod", name))
    assert worker.name in gaps(report(simulated, "--no-scan"))["pods"]


def test_a_worker_that_is_lost_with_its_node_holds_up_a_purge_and_the_switch(simulated):
    simulated.deploy(**TWO)
    simulated.warmed()
    (lost := worker_of(simulated)).in_flight.append(lost.entry("acme", "it never stops"))
    simulated.delete("Pod", lost.name)
    simulated.until(lambda: len(simulated.node.workers) == 2 and len(simulated.pods()) == 1)
    simulated.edit(cache={"enabled": False})
    done = overdue_purge(simulated)
    assert (done["outcome"], lost.name in done["message"]) == ("Unverified", True)
    assert simulated.status["cache"]["unconfirmedPods"] == [lost.name]
    assert still_caching(simulated.api, simulated.name, "chat", CacheStatus()) == [lost.name]


def test_a_worker_whose_leaders_containers_are_down_is_an_orphan(simulated):
    simulated.deploy(**TWO)
    pods, (leader,) = simulated.list("Pod"), simulated.pods()
    assert orphans(pods) == []
    down = leader | {"status": {"phase": "Running", "containerStatuses": []}}
    found = orphans([down if name_of(pod) == name_of(leader) else pod for pod in pods])
    assert [*map(name_of, found)] == [worker_of(simulated).name]


def test_a_purge_counts_both_pods_and_their_blocks(simulated):
    simulated.deploy(**TWO)
    simulated.warmed()
    simulated.purge(tenant="acme")
    done = simulated.ended_purge(tenant="acme")
    assert (done["outcome"], done["podsConfirmed"], done["blocksZeroed"]) == ("Verified", 2, 2)


def test_a_purge_is_not_verified_while_a_worker_has_an_older_policy(simulated):
    simulated.deploy(**TWO)
    simulated.warmed()
    worker_of(simulated).stuck = True
    assert overdue_purge(simulated)["outcome"] == "Unverified"


def test_the_switch_reaches_a_worker_at_once_and_names_one_that_it_does_not(simulated):
    simulated.deploy(**TWO)
    (worker := worker_of(simulated)).stuck = True
    simulated.edit(cache={"enabled": False})
    simulated.run(10)
    assert worker.name in simulated.status["cache"]["unconfirmedPods"]
    worker.stuck = False
    simulated.run(5)
    assert simulated.status["cache"]["confirmed"]


def test_no_key_seals_until_every_worker_can_open_with_it(simulated):
    before = simulated.deploy(**TWO)["keyId"]
    (worker := worker_of(simulated)).stuck = True
    simulated.annotate(names.ROTATE, "now")
    simulated.run(30)
    assert simulated.status["keyId"] == before
    worker.stuck = False
    simulated.until(lambda: worker.ring.current.id == simulated.status["keyId"] != before)


def test_status_names_the_worker_that_holds_a_replica_up(simulated):
    no_node = {"type": "PodScheduled", "status": "False", "message": "Insufficient gpu."}
    simulated.node.worker_trouble = {"phase": "Pending", "conditions": [no_node]}
    simulated.apply(**TWO)
    message = simulated.reaches("Reconciling", "Unschedulable")
    assert f"pod {name_of(workers(simulated)[0])} has no node" in message


@pytest.mark.parametrize(
    "leaders", ["node 1 has stopped, so its replica stops", "a scheduler stopped with RuntimeError"]
)
def test_status_gives_the_cause_of_a_crash_and_not_its_effect_on_the_leader(simulated, leaders):
    def crashing(words):
        crash = {"terminated": {"exitCode": 1, "message": words}}
        engine = {"name": "engine", "state": {"waiting": {}}, "lastState": crash, "restartCount": 2}
        return {"phase": "Running", "containerStatuses": [engine]}

    simulated.node.worker_trouble = crashing("kvseal: this is not the model that was measured")
    simulated.apply(**TWO)
    simulated.until(lambda: workers(simulated))
    effect = crashing(f"kvseal: {leaders}")
    simulated.until(lambda: not replica.is_held(simulated.pods()[0]))
    simulated.server.replace(simulated.pods()[0] | {"status": effect})
    simulated.run(3)
    assert "not the model that was measured" in simulated.reaches("Stalled", "PodFailing")


def test_status_names_a_worker_whose_files_have_changed(simulated):
    simulated.deploy(**TWO)
    (worker := worker_of(simulated)).changed_files = ["config.json"]
    assert f"under pod {worker.name};" in simulated.reaches("Stalled", "FilesChanged")


def test_deleting_the_resource_counts_both_pods_blocks_and_leaves_nothing(simulated):
    simulated.deploy(**TWO)
    simulated.warmed()
    simulated.delete(SID)
    simulated.until(lambda: not simulated.get(SID))
    assert (workers(simulated), policies(simulated)) == ([], [])
    done = simulated.ended_purge(all=True)
    assert (done["podsConfirmed"], done["blocksZeroed"]) == (2, 2)


def test_gang_schedulers_get_the_replicas_name_and_workers_follow_their_leader(simulated):
    term = {"topologyKey": "rack", "labelSelector": {}, "matchLabelKeys": [names.REPLICA]}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    group = {"scheduling.example/group": replica.PLACEHOLDER}
    pod = {"metadata": {"labels": group, "annotations": group}}
    pod["spec"] = {"affinity": {"podAffinity": {required: [term]}}}
    simulated.deploy(**on_two(podTemplate=pod))
    pods = [*simulated.pods(), *workers(simulated)]
    for section in ("labels", "annotations"):
        groups = [pod["metadata"][section]["scheduling.example/group"] for pod in pods]
        assert groups == [name_of(pods[0])] * 2
    assert [pod["spec"]["affinity"]["podAffinity"][required] for pod in pods] == [[], [term]]


@pytest.mark.parametrize(
    ("budget", "pods_that_stay"),
    [
        ({"maxUnavailable": 1}, 7),
        ({"maxUnavailable": "30%"}, 6),
        ({"minAvailable": 3}, 7),
        ({"minAvailable": "60%"}, 7),
        ({"minAvailable": 4}, 8),
        ({"minAvailable": 0}, 0),
    ],
)
def test_the_budget_takes_each_evicted_pod_for_a_lost_replica(budget, pods_that_stay):
    made = children(resource(**on_two(replicas=4, disruptionBudget=budget)), Installation("kvseal"))
    (spec,) = (one["spec"] for one in made if one["kind"] == "PodDisruptionBudget")
    assert (spec["minAvailable"], "maxUnavailable" in spec) == (pods_that_stay, False)
    assert names.NAME not in spec["selector"]["matchLabels"]


@pytest.mark.parametrize(("nodes", "canary", "at_last"), [(2, False, 1), (1, True, 2)])
def test_at_no_moment_of_a_rollout_could_evictions_take_too_many_replicas(
    simulated, nodes, canary, at_last
):
    def evictions():
        """How many pods the budget lets go. Each may take a replica, and one must stay."""
        pods = [pod for pod in simulated.list("Pod") if is_ready(pod) and not is_leaving(pod)]
        allowed = len(pods) - simulated.get("PodDisruptionBudget")["spec"]["minAvailable"]
        assert allowed < sum(bool(label(pod, names.NAME)) for pod in pods)
        return allowed

    spec = on_two(replicas=2, disruptionBudget={"minAvailable": 1}, rollout={"canary": canary})
    simulated.deploy(**merged(simulated.pins(), spec))
    assert evictions() == 1
    simulated.edit(engine={"nodes": nodes, "args": ["-tp=4"]})
    for _ in range(7):
        simulated.step()
        evictions()
    assert len({label(pod, names.REVISION) for pod in simulated.pods()}) == 2
    simulated.until(lambda: evictions() == at_last)


def test_the_number_of_nodes_is_part_of_a_revision_and_one_changes_nothing():
    ours, one = Installation("kvseal"), on_two(engine={"nodes": None})
    assert effect(resource(**one), resource(**TWO), ours).new_revision
    assert children(resource(engine={"nodes": 1}), ours) == children(resource(), ours)


def test_a_long_name_leaves_room_for_what_kubernetes_adds():
    one, other = (replica.name_for("a" * 58 + end) for end in ("bcdef", "bcdeg"))
    assert (len(one), one != other) == (52, True)


GPUS = {"resources": {"limits": {"nvidia.com/gpu": 8}}}


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ({"args": []}, "2 nodes cannot share 1 rank evenly; set --tensor-parallel-size"),
        ({"args": ["-tp=2", "-dp=2"]}, "--data-parallel-size is refused on several nodes"),
        ({"type": "SGLang", "args": ["--tp-size=4", "--attn-dp-size=2"]}, "--attn-dp-size is"),
        ({"args": ["-tp=32"], **GPUS}, "takes 16 GPUs on each node"),
        ({"args": ["-tp=8", "-pp=2"], **GPUS}, None),
    ],
)
def test_parallelism_that_does_not_suit_the_nodes_is_refused(engine, words):
    refusals = review.refusals(resource(**on_two(engine=engine)).spec)
    assert [words in one for one in refusals] == ([True] if words else [])


@pytest.mark.wide
@pytest.mark.parametrize("count", [1, 2])
def test_on_a_real_api_server_a_killed_workers_replica_comes_back_whole(space, count):
    space.deploy(**merged(space.pins(), on_two(replicas=count)))
    struck, *spared = whole(space, count)
    with space.traffic() if spared else contextlib.nullcontext():
        space.delete("Pod", f"{struck}-1")
        space.until(lambda: not space.get("Pod", struck))
        assert set(spared) < set(whole(space, count))
    assert space.until(lambda: space.ask()["model"]) == "red"


@pytest.mark.wide
def test_on_a_real_api_server_a_foreground_deletion_spares_the_network_policy(space):
    space.deploy(**merged(space.pins(), TWO))
    (name,) = whole(space, 1)
    uid = space.get("NetworkPolicy", name)["metadata"]["uid"]
    # The replica drains until this client hangs up.
    with contextlib.closing(HTTPConnection(*space.cluster.expose("chat"))) as held:
        headers = {"Authorization": f"Bearer {KEYS['acme']}", "Content-Type": "application/json"}
        held.request("POST", "/v1/completions", '{"model": "chat", "prompt": "!hold"}', headers)
        space.until(lambda: space.ask()["holding"])
        space.cluster.kubectl("delete", "sid/chat", "--cascade=foreground", "--wait=false")
        space.until(lambda: is_leaving(space.get("Pod", f"{name}-1")))
        assert space.get("NetworkPolicy", name)["metadata"]["uid"] == uid
    space.until(lambda: not (space.get(SID) or policies(space) or workers(space)))
