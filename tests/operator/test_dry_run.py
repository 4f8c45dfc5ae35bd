"""The engine judges each new pod template in a Job, before any pod is made from it."""

import pytest

from kvseal_operator.manifests.common import Installation

NO_ROOM = {"maxSurge": 0, "maxUnavailable": 1}
MISTAKE = {"args": ["--nonsense"]}


def dry_run_pod(space):
    def jobs():
        return [job for job in space.list("Job") if "-dry-run-" in job["metadata"]["name"]]

    return space.until(jobs)[0]["spec"]["template"]["spec"]


def events(space, reason):
    return [event["message"] for event in space.list("Event") if event["reason"] == reason]


def test_a_mistake_costs_no_pod_and_stays_stalled_through_each_retry(simulated):
    space = simulated
    space.deploy(rollout=NO_ROOM)
    before = space.revision, space.lifetimes()
    with space.traffic():
        space.edit(engine=MISTAKE)
        assert "unrecognized arguments: --nonsense" in space.reaches("Stalled", "DryRunFailed")
        space.run(150)
        assert space.node.jobs_run.count("engine") == 3
        assert len(events(space, "DryRunFailed")) == 1
        space.edit(engine={"args": None})
        space.ready()
    assert (space.revision, space.lifetimes()) == before


def test_mending_a_flag_does_not_measure_the_model_again(simulated):
    simulated.apply(engine=MISTAKE)
    simulated.reaches("Stalled", "DryRunFailed")
    measured_by = simulated.now
    simulated.run(30)
    simulated.edit(engine={"args": ["--dtype=half"]})
    assert simulated.ready()["revision"]["measuredAt"] < measured_by.isoformat()
    assert simulated.node.jobs_run.count("model") == 1


def test_a_setting_that_keeps_the_revision_is_judged_too(simulated):
    simulated.deploy(rollout=NO_ROOM)
    before = simulated.lifetimes()
    simulated.node.dry_run = lambda _: {"error": "invalid int value"}
    simulated.edit(engine={"args": ["--max-num-seqs=many"]})
    simulated.reaches("Stalled", "DryRunFailed")
    assert simulated.lifetimes() == before


def test_neither_scaling_nor_a_new_operator_needs_one(simulated):
    simulated.deploy()
    simulated.node.jobs_run.clear()
    simulated.start_operator(Installation("kvseal:newer"))
    simulated.edit(replicas=2, cache={"ttl": "5m"})
    assert (simulated.ready()["readyReplicas"], simulated.node.jobs_run) == (2, [])


def test_a_spec_can_go_without(simulated):
    simulated.apply(engine=MISTAKE)
    assert "set rollout.dryRun to false" in simulated.reaches("Stalled", "DryRunFailed")
    simulated.edit(rollout={"dryRun": False})
    simulated.ready()


def test_what_cannot_be_judged_goes_ahead_with_one_event(simulated):
    simulated.node.dry_run = lambda _: {"passed": True, "unjudged": "no libcuda.so.1"}
    simulated.deploy()
    (event,) = events(simulated, "DryRunIncomplete")
    assert "no libcuda.so.1" in event


def test_a_job_that_was_stopped_has_not_passed_and_runs_again(simulated):
    reports = [{}, {"passed": True}]
    simulated.node.dry_run = lambda _: reports.pop(0)
    simulated.apply()
    assert "without a report" in simulated.reaches("Stalled", "DryRunFailed")
    assert not simulated.pods()
    simulated.ready()


def test_a_claim_that_only_the_serving_pod_can_mount_does_not_hold_a_rollout_up(simulated):
    modes = {"spec": {"accessModes": ["ReadWriteOncePod"]}}
    simulated.patch("PersistentVolumeClaim", "models", modes)
    simulated.deploy(rollout=NO_ROOM)
    simulated.edit(engine={"args": ["--dtype=half"]})
    simulated.ready()
    assert simulated.node.jobs_run.count("engine") == 1
    assert "ReadWriteOncePod" in events(simulated, "DryRunIncomplete")[0]


def test_the_job_has_the_pods_flags_and_files_but_no_gpu_weights_or_keys(simulated):
    simulated.create("ConfigMap", "templates", data={"chat": "x"})
    simulated.apply(
        model={"uri": "s3://bucket/red"},
        podTemplate={"spec": {"volumes": [{"name": "t", "configMap": {"name": "templates"}}]}},
        engine={
            "args": ["--chat-template=/t/$chat"],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}],
            "volumeMounts": [{"name": "t", "mountPath": "/t"}],
            "resources": {"limits": {"nvidia.com/gpu": 1, "memory": "64Gi"}},
        },
    )
    pod = dry_run_pod(simulated)
    simulated.ready()
    serving = simulated.pods()[0]["spec"]
    (engine,), real = pod["containers"], serving["containers"][0]
    assert (engine["image"], engine["command"][5:]) == (real["image"], real["command"][3:])
    assert next(one for one in serving["volumes"] if one["name"] == "t") in pod["volumes"]
    assert engine["resources"]["limits"] == {"memory": "8Gi"}
    gpus = [one["value"] for one in engine["env"] if one["name"] == "NVIDIA_VISIBLE_DEVICES"]
    assert gpus == ["void"]
    assert pod["initContainers"][1]["command"][-1] == "--no-weights"
    assert not [volume for volume in pod["volumes"] if "secret" in volume]


def test_the_job_needs_nothing_that_only_a_pod_with_gpus_or_huge_pages_is_given(simulated):
    huge = {"name": "huge", "emptyDir": {"medium": "HugePages-2Mi"}}
    theirs = {"key": "team", "operator": "Exists"}
    simulated.apply(
        podTemplate={"spec": {"volumes": [huge], "tolerations": [theirs]}},
        engine={
            "volumeMounts": [{"name": "huge", "mountPath": "/huge"}],
            "resources": {"limits": {"nvidia.com/gpu": 1, "hugepages-2Mi": "1Gi", "memory": "4G"}},
        },
    )
    pod = dry_run_pod(simulated)
    assert {"name": "huge", "emptyDir": {}} in pod["volumes"]
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "4G"}
    gpus = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    assert pod["tolerations"] == [theirs, gpus]


@pytest.mark.wide
def test_on_a_real_api_server_it_runs_at_the_restricted_level_and_saves_the_pod(space):
    space.create("ConfigMap", "templates", data={"chat": "short"})
    spec = space.pins() | {"rollout": NO_ROOM | {"dryRun": True}}
    spec["podTemplate"] = {"spec": {"volumes": [{"name": "t", "configMap": {"name": "templates"}}]}}
    spec["engine"]["volumeMounts"] = [{"name": "t", "mountPath": "/t"}]
    space.deploy(**spec)
    before = space.lifetimes()

    space.patch("ConfigMap", "templates", {"data": {"chat": "long"}})
    space.edit(engine=MISTAKE)
    assert "--nonsense" in space.reaches("Stalled", "DryRunFailed")
    space.patch("ConfigMap", "templates", {"data": {"chat": "short"}})
    space.edit(engine={"args": None})
    space.ready()
    assert space.lifetimes() == before
    space.until(lambda: sum("immutable" in one for one in space.list("ConfigMap")) == 1)
