"""How one revision replaces another, and what becomes of the old one's cache."""

import pytest

from devcluster.client import CommandFailed
from kvseal.provenance.fingerprint import fingerprint
from kvseal_operator.manifests.common import Installation


@pytest.fixture
def space(simulated):
    return simulated


def model(flavour):
    return {"uri": f"pvc://models/{flavour}"}


def revisions(space):
    return sorted(pod["metadata"]["labels"]["kvseal.io/revision"] for pod in space.pods())


def test_a_swap_and_a_rollback_fail_no_request_and_each_ends_in_a_purge(space):
    red = space.deploy(replicas=2)["revision"]["id"]
    space.ask(prompt="secret")
    with space.traffic() as replies:
        space.edit(model=model("green"))
        space.until(lambda: space.list("CachePurge"))
        assert red not in revisions(space)
        purged = space.ended_purge(revision=red)
        green = space.ready()["revision"]["id"]
        assert {entry.revision for entry in space.entries()} == {green}

        space.edit(model=model("red"), replicas=1)
        assert space.ended_purge(revision=green)["outcome"] == "Verified"
    assert (purged["outcome"], purged["entriesDeleted"]) == ("Verified", 2)
    assert {reply["model"] for reply in replies} == {"red", "green"}
    assert space.revision not in (red, green)
    assert not space.ask(prompt="secret")["hit"]
    assert [line["details"]["revision"] for line in space.audit("PurgeVerified")] == [red, green]


def test_a_revision_is_not_purged_while_a_replica_set_could_still_make_a_pod_of_it(space):
    old = space.deploy(replicas=0)["revision"]["id"]
    labels = {"kvseal.io/part-of": "chat", "kvseal.io/revision": old}
    space.create("ReplicaSet", "late", labels, spec={"replicas": 1})
    space.edit(model=model("green"))
    space.run(30)
    assert (space.revision != old, space.list("CachePurge")) == (True, [])
    space.delete("ReplicaSet", "late")
    assert space.ended_purge(revision=old)["outcome"] == "NothingMatched"


def test_a_change_of_engine_is_a_rollout_that_fails_no_request_and_ends_in_a_purge(space):
    old = space.deploy()["revision"]["id"]
    space.ask(prompt="secret")
    with space.traffic() as replies:
        space.edit(engine={"type": "SGLang"})
        purged = space.ended_purge(revision=old)
        space.ready()
    assert (purged["outcome"], purged["entriesDeleted"]) == ("Verified", 2)
    assert len({reply["pod"] for reply in replies}) == 2
    assert not space.ask(prompt="secret")["hit"]
    assert {entry.revision for entry in space.entries()} == {space.revision}
    engine, gate = (" ".join(one["command"]) for one in space.pods()[0]["spec"]["containers"])
    assert "-m kvseal.engines.sglang " in engine
    assert "--engine sglang " in gate
    created = [line["details"]["engine"] for line in space.audit("RevisionCreated")]
    assert created == ["vLLM", "SGLang"]
    assert "SGLang" in space.plugin("status", "chat")

    space.edit(engine={"args": ["--enable-hier"]})
    assert "--enable-hierarchical-cache is refused" in space.reaches("Stalled", "SettingRefused")


def test_overlapping_rollouts_purge_every_revision_that_they_pass(space):
    passed = [space.deploy()["revision"]["id"]]
    for change in ({"region": "local"}, {"zone": "b"}, {"engine": {"args": ["--dtype=half"]}}):
        # A request that does not end keeps this revision's pod alive through the next rollouts.
        (replica,) = space.until(lambda: [r for r in space.node.serving() if not r.in_flight])
        replica.ask("acme", "secret")
        replica.in_flight.append(replica.entry("acme", "long"))
        space.edit(**change, model={"name": f"chat-{len(passed)}"})
        passed.append(space.until(lambda: (now := space.revision) not in passed and now))
    space.ready()
    assert revisions(space) == sorted(passed)
    assert {entry.revision for entry in space.entries()} == set(passed[:-1])
    assert not space.list("CachePurge")

    for replica in space.node.replicas.values():
        replica.in_flight.clear()
    for revision in passed[:-1]:
        assert space.ended_purge(revision=revision)["outcome"] == "Verified"
    space.until(lambda: not space.status["retired"])
    assert (revisions(space), space.entries()) == (passed[-1:], [])


def test_with_no_spare_room_a_bad_model_costs_one_pod_and_reverting_heals(space):
    space.node.room = 3
    space.deploy(replicas=3)
    with space.traffic():
        space.edit(model=model("unloadable"))
        assert "set rollout.maxSurge 0" in space.reaches("Reconciling", "Unschedulable")
        space.edit(rollout={"maxSurge": 0, "maxUnavailable": 1})
        assert "the model does not load" in space.reaches("Stalled", "PodFailing")
        space.run(20)
        assert space.status["readyReplicas"] == 2
        space.edit(model=model("red"))
        assert space.ready()["readyReplicas"] == 3


NO_ROOM = {"maxSurge": 0, "maxUnavailable": 1}


def stall(space, **spec):
    """Roll out a model that does not load, and return its revision."""
    before = space.revision
    space.edit(model=model("unloadable"), **spec)
    space.until(lambda: space.revision != before)
    space.reaches("Stalled", "PodFailing")
    space.run(10)
    return space.revision


def test_reverting_a_stalled_rollout_keeps_the_pods_that_still_serve_and_their_caches(space):
    red = space.deploy(replicas=3, rollout=NO_ROOM, cache={"store": None})["revision"]["id"]
    for replica in space.node.serving():
        replica.ask("acme", "warm")
    with space.traffic():
        given_up = [stall(space), stall(space, zone="b")]
        survivors, jobs = space.node.serving(), len(space.node.jobs_run)
        space.start_operator(Installation("kvseal:newer"))
        space.edit(model=model("red"), zone=None)
        status = space.ready()
    assert (status["revision"]["id"], status["readyReplicas"], status["previous"]) == (red, 3, [])
    assert [one.ask("acme", "warm")["hit"] for one in space.node.serving()] == [True, True, False]
    assert (space.node.serving()[:2], len(space.node.jobs_run)) == (survivors, jobs)
    assert [line["details"]["revision"] for line in space.audit("RolloutReverted")] == given_up[1:]
    space.until(lambda: not space.status["retired"])
    assert {purge["spec"]["revision"] for purge in space.list("CachePurge")} == set(given_up)


def test_a_revision_that_was_given_up_never_comes_back_under_its_id(space):
    space.node.room = 1
    red, tried = space.deploy()["revision"]["id"], []
    for _ in range(2):
        space.edit(engine={"args": ["--dtype=half"]})
        space.reaches("Reconciling", "Unschedulable")
        tried.append(space.revision)
        space.edit(engine={"args": None})
        space.ended_purge(revision=tried[-1])
    assert len({red, *tried}) == 3


def test_a_revert_after_the_last_old_pod_was_told_to_stop_is_a_new_revision(space):
    red = space.deploy(rollout=NO_ROOM)["revision"]["id"]
    (replica,) = space.node.serving()
    replica.in_flight.append(replica.entry("acme", "long"))
    stall(space)
    space.edit(model=model("red"))
    assert space.ready()["revision"]["id"] != red


def test_reverting_a_setting_of_the_pods_keeps_them_though_the_operator_is_newer(space):
    space.node.room = 1
    space.deploy()
    before = space.lifetimes()
    space.start_operator(Installation("kvseal:newer"))
    space.edit(engine={"resources": {"limits": {"nvidia.com/gpu": 8}}})
    space.reaches("Reconciling", "Unschedulable")
    space.edit(engine={"resources": None})
    space.ready()
    assert space.lifetimes() == before


def test_a_promotion_that_stalls_can_be_reverted_too(space):
    space.node.room = 3
    red = space.deploy(replicas=2, rollout={"canary": True})["revision"]["id"]
    before = space.lifetimes()
    stall(space)
    space.plugin("promote", "chat")
    space.run(10)
    space.edit(model=model("red"))
    assert (space.ready()["revision"]["id"], space.lifetimes()) == (red, before)


def test_a_canary_holds_at_one_pod_until_it_is_promoted_or_reverted(space):
    red = space.deploy(replicas=2, rollout={"canary": True})["revision"]["id"]
    stable = space.lifetimes()
    with pytest.raises(CommandFailed, match="holds no canary"):
        space.plugin("promote", "chat")
    with space.traffic():
        space.edit(model=model("blue"))
        space.reaches("Reconciling", "CanaryHeld")
        blue = space.revision
        space.run(60)
        assert revisions(space) == sorted([red, red, blue])
        space.edit(model=model("red"))
        assert space.ended_purge(revision=blue)["outcome"] == "Verified"
        assert (space.revision, space.lifetimes()) == (red, stable)

        space.edit(model=model("green"))
        space.reaches("Reconciling", "CanaryHeld")
        space.plugin("promote", "chat", "--wait", "--reason=looks right")
        assert space.ended_purge(revision=red)["outcome"] == "Verified"
    assert {space.ask()["model"] for _ in range(8)} == {"green"}


def test_a_spec_that_cannot_run_stalls_with_its_cause_and_the_old_revision_serves_on(space):
    revision, before = space.deploy()["revision"]["id"], space.lifetimes()
    weights = fingerprint(space.models / "red").weights
    faults = [
        ({"model": model("absent")}, "MeasureFailed", "absent: No such file"),
        ({"model": {"uri": "pvc://nowhere"}}, "NotFound", "PersistentVolumeClaim nowhere"),
        ({"model": {"weightsSha256": "0" * 64}}, "PinMismatch", f"files measure {weights}"),
        ({"engine": {"image": "localhost/none:1"}}, "MeasureFailed", "has no image"),
        ({"engine": {"args": ["--enable_log_requests"]}}, "SettingRefused", "log"),
        ({"gate": {"tlsSecretName": "tenants"}}, "NotFound", "has no entry tls.crt"),
    ]
    with space.traffic():
        for spec, reason, cause in faults:
            space.apply(**spec)
            assert cause in space.reaches("Stalled", reason)
        assert space.deploy()["revision"]["id"] == revision
    assert space.lifetimes() == before
    warned = {event["reason"] for event in space.list("Event") if event["type"] == "Warning"}
    assert {reason for _, reason, _ in faults} <= warned


def test_a_moved_tag_and_changed_files_wait_for_a_restart(space):
    tag = "localhost/moving:latest"
    old, new = (f"localhost/moving@sha256:{digit * 64}" for digit in "ab")
    space.node.registry[tag] = old
    first = space.deploy(engine={"image": tag})["revision"]
    space.ask()
    space.node.registry[tag] = new
    space.node.other_digests.add(old)
    # The second change has the model measured again, and must leave the image as it was.
    for change in ({"replicas": 2}, {"model": model("green")}):
        space.edit(**change)
        space.ready()
        images = {pod["spec"]["containers"][0]["image"] for pod in space.pods()}
        assert images == {f"{tag}@sha256:{'a' * 64}"}
    space.ended_purge(revision=first["id"])
    second = space.revision

    space.ask()
    (space.models / "green" / "model.safetensors").write_text("pink")
    space.node.serving()[0].changed_files = ["model.safetensors"]
    assert "model.safetensors changed" in space.reaches("Stalled", "FilesChanged")
    assert space.revision == second
    space.plugin("restart", "chat", "--wait")
    third = space.status["revision"]
    assert third["imageDigest"] == f"sha256:{'b' * 64}"
    assert third["weightsSha256"] == fingerprint(space.models / "green").weights
    assert space.ended_purge(revision=second)["outcome"] == "Verified"
    assert space.ask()["model"] == "pink"


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (model("red"), "undo that, or run `kubectl kvseal restart chat` to accept it"),
        ({"uri": "s3://bucket/red", "cacheClaimName": "models"}, "to download it again"),
        ({"uri": "s3://bucket/red"}, "delete the pod"),
    ],
)
def test_changed_files_stall_with_advice_that_fits_and_only_until_they_are_put_back(
    space, source, advice
):
    revision, before = space.deploy(model=source)["revision"]["id"], space.lifetimes()
    (replica,) = space.node.serving()
    replica.changed_files = ["config.json"]
    assert advice in space.reaches("Stalled", "FilesChanged")
    replica.changed_files = []
    assert (space.ready()["revision"]["id"], space.lifetimes()) == (revision, before)


def test_more_replicas_make_no_revision_and_replace_no_pod(space):
    revision, before = space.deploy()["revision"]["id"], space.lifetimes()
    space.edit(replicas=3)
    assert (space.ready()["readyReplicas"], space.revision) == (3, revision)
    assert before.items() < space.lifetimes().items()


def test_a_new_operator_restarts_no_pod_and_restart_brings_its_runtime_and_site(space):
    space.deploy()
    before, proxy = space.lifetimes(), {"HTTPS_PROXY": "http://proxy:3128"}
    site = {"pull_secrets": ("registry",), "ca_bundle": "PEM", "proxy_env": proxy}
    with space.traffic():
        space.start_operator(Installation("kvseal:newer", **site))
        space.run(60)
        assert space.status["outdatedPods"]
        assert space.lifetimes() == before

        space.plugin("restart", "chat")
        (job,) = space.until(lambda: space.list("Job"))
        space.until(lambda: not space.status["outdatedPods"])
    for child in (job, space.get("Deployment")):
        pod = child["spec"]["template"]["spec"]
        assert pod["imagePullSecrets"] == [{"name": "registry"}]
        assert "kvseal:newer" in [container["image"] for container in pod["containers"]]
        for container in pod["containers"]:
            env = {entry["name"]: entry.get("value") for entry in container["env"]}
            assert proxy.items() <= env.items()
            assert env["SSL_CERT_FILE"] == "/kvseal/policy/ca.crt"
    assert space.get("ConfigMap", "chat-policy")["data"]["ca.crt"] == "PEM"


@pytest.mark.wide
def test_a_real_deployment_takes_its_old_pods_back_on_a_revert(module_space):
    space = module_space
    revision, before = space.deploy(**space.pins())["revision"]["id"], space.lifetimes()
    prompt = space.warmed()
    space.edit(engine={"args": ["--dtype=half"], "resources": {"limits": {"nvidia.com/gpu": 1}}})
    space.reaches("Reconciling", "Unschedulable")
    given_up = space.revision
    space.edit(engine={"args": None, "resources": None})
    assert (space.ready()["revision"]["id"], space.lifetimes()) == (revision, before)
    assert space.ended_purge(revision=given_up)["outcome"] == "NothingMatched"
    assert space.ask(prompt=prompt)["hit"]
