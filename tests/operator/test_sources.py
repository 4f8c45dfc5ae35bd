"""Where models come from."""

import shutil
from datetime import timedelta

import pytest

from devcluster import images
from devcluster.cluster import registry_of
from devcluster.node.images import push
from kvseal.provenance.fingerprint import fingerprint
from kvseal.provenance.source import cache_folder
from kvseal_operator.manifests.disk import DISK
from kvseal_operator.plan.digest import digest_of
from tests.operator.space import ENGINE, STAND_IN, write_model
from tests.operator.world import World

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.mark.wide
def test_a_private_mirrors_branch_is_pinned_to_its_commit(space):
    repo = space.models / "hub"
    write_model(repo / FIRST, "first")
    write_model(repo / SECOND, "second")
    (repo / "main").write_text(FIRST)
    command = ["python", f"{STAND_IN}/hub.py", "/models/hub", "0.0.0.0", "8080", "hf_token"]
    space.serve("mirror", ENGINE, command, 8080)
    space.put_secret("hub", {"HF_ENDPOINT": "http://mirror:8080", "HF_TOKEN": "hf_wrong"})
    space.apply(model={"uri": "hf://acme/private", "credentialsSecretName": "hub"})
    refusal = space.reaches("Stalled", "MeasureFailed")
    assert "401" in refusal
    assert "hf_wrong" not in refusal

    space.put_secret("hub", {"HF_TOKEN": "hf_token"})
    space.plugin("restart", "chat", "--wait")
    assert space.status["revision"]["commit"] == FIRST
    (repo / "main").write_text(SECOND)
    space.edit(replicas=2)
    space.ready()
    assert {space.ask(prompt=str(n))["model"] for n in range(12)} == {"first"}


@pytest.mark.wide
def test_a_bucket_is_read_once_into_a_cache_claim_adapters_too(space):
    push(registry_of(space.cluster), images.program_image("rclone/rclone:1", "rclone"))
    bucket = space.models / "bucket"
    write_model(bucket / "llm", "from a bucket")
    write_model(bucket / "legal", "an adapter")
    serve = ["rclone", "serve", "s3", "/models", "--addr=:9000", "--auth-key=reader,right-secret"]
    space.serve("s3", "rclone/rclone:1", serve, 9000)
    login = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "right-secret"}
    space.put_secret("s3", login | {"AWS_ENDPOINT_URL": "http://s3:9000"})
    space.claim("downloads")
    model = {
        "uri": "s3://bucket/llm",
        "adapters": [{"name": "legal", "uri": "s3://bucket/legal", "tenants": ["*"]}],
        "credentialsSecretName": "s3",
        "cacheClaimName": "downloads",
    }
    revision = space.deploy(model=model)["revision"]
    assert revision["weightsSha256"] == fingerprint(bucket / "llm").weights
    assert revision["adapters"][0]["weightsSha256"] == fingerprint(bucket / "legal").weights

    shutil.rmtree(bucket)
    space.edit(replicas=2)
    assert space.ready()["readyReplicas"] == 2
    assert space.ask()["model"] == "from a bucket"


def fetcher(pod, name="fetch-model"):
    return next(one for one in pod["spec"]["initContainers"] if one["name"] == name)


def test_a_branch_stays_at_the_commit_that_was_measured_until_a_restart(simulated):
    space = simulated
    write_model(space.models / FIRST, "first")
    write_model(space.models / SECOND, "second")
    space.node.branch = FIRST
    space.put_secret("hub", {"HF_TOKEN": "hf_token"})
    space.apply(model={"uri": "hf://acme/private", "credentialsSecretName": "hub"})
    (job,) = space.until(lambda: space.list("Job"))
    assert space.ready()["revision"]["commit"] == FIRST
    engine, gate = space.pods()[0]["spec"]["containers"]
    for container in (job["spec"]["template"]["spec"]["containers"][0], fetcher(space.pods()[0])):
        assert container["envFrom"] == [{"secretRef": {"name": "hub"}}]
    assert "envFrom" not in engine | gate

    space.node.branch = SECOND
    space.edit(replicas=2)
    space.ready()
    assert {space.ask()["model"] for _ in range(2)} == {"first"}
    space.plugin("restart", "chat", "--wait")
    assert {space.ask()["model"] for _ in range(2)} == {"second"}


def test_a_draft_model_is_measured_pinned_and_part_of_the_revision(simulated):
    space = simulated
    red, blue = (fingerprint(space.models / flavour).weights for flavour in ("red", "blue"))
    adapters = [{"name": "legal", "uri": "pvc://models/red", "tenants": ["*"]}]
    model = {"uri": "pvc://models/red", "adapters": adapters, "draft": {"uri": "s3://bucket/blue"}}
    first = space.deploy(model=model)["revision"]
    [pod] = space.pods()
    engine = pod["spec"]["containers"][0]
    assert first["draft"]["weightsSha256"] == blue
    assert {"name": "KVSEAL_DRAFT", "value": blue} in engine["env"]
    assert f"--draft={fetcher(pod, 'fetch-draft')['command'][-1]}" in engine["command"]
    assert f"Draft model: {blue}" in " ".join(space.plugin("status", "chat").split())

    space.edit(model={"draft": {"sha256": red}})
    assert f"spec.model.draft.sha256 is {red}" in space.reaches("Stalled", "PinMismatch")
    space.edit(model={"draft": {"uri": "s3://bucket/red"}})
    second = space.ready()["revision"]
    assert (second["draft"]["weightsSha256"], second["id"] == first["id"]) == (red, False)
    space.edit(model={"draft": None})
    assert "draft" not in space.ready()["revision"]


def room(space):
    """What a pod's init containers request of its node's disk, and their limit."""
    space.ready()
    (pod,) = (pod for pod in space.pods() if "deletionTimestamp" not in pod["metadata"])
    asked = [one["resources"] for one in pod["spec"]["initContainers"]]
    return [size for one in asked for part in one.values() if (size := part.get(DISK))]


def test_a_pod_asks_its_node_for_the_room_that_its_downloads_take(simulated):
    write_model(simulated.models / "large", "x" * (3 << 20))
    write_model(simulated.models / "tuned", "x" * (2 << 20))
    adapters = [
        {"name": name, "uri": f"{source}/tuned", "tenants": ["*"]}
        for name, source in (("fetched", "s3://bucket"), ("mounted", "pvc://models"))
    ]
    simulated.deploy(
        model={"uri": "s3://bucket/large", "adapters": adapters, "cacheClaimName": "models"}
    )
    assert room(simulated) == []
    simulated.edit(model={"cacheClaimName": None})
    assert room(simulated) == ["6Mi"]


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"requests": {DISK: "1.5Gi"}}, ["1537Mi"]),
        ({"limits": {DISK: 2**30}}, ["1025Mi", "1025Mi"]),
        ({"requests": {DISK: "1G"}, "limits": {DISK: "2Gi"}}, ["954Mi", "2049Mi"]),
    ],
)
def test_a_download_takes_none_of_the_engines_own_disk(simulated, resources, expected):
    simulated.apply(model={"uri": "s3://bucket/red"}, engine={"resources": resources})
    assert room(simulated) == expected


def test_pods_look_in_a_cache_claim_for_the_files_that_were_measured(simulated):
    space = simulated
    space.create("PersistentVolumeClaim", "downloads")
    adapter = {"name": "legal", "uri": "s3://bucket/blue", "tenants": ["*"]}
    model = {"uri": "s3://bucket/red", "adapters": [adapter], "cacheClaimName": "downloads"}
    revision = space.deploy(model=model)["revision"]
    red, blue = (fingerprint(space.models / flavour) for flavour in ("red", "blue"))
    assert revision["weightsSha256"] == red.weights
    assert revision["adapters"][0]["weightsSha256"] == blue.weights

    (pod,) = space.pods()
    folders = {"model": cache_folder(red.weights, red.tokenizer)}
    folders["adapter-0"] = cache_folder(blue.weights, None)
    for part, folder in folders.items():
        *_, flag, wanted = fetcher(pod, f"fetch-{part}")["command"]
        assert (flag, wanted.endswith(f"/{folder}")) == ("--want", True)
        assert wanted in " ".join(pod["spec"]["containers"][0]["command"])


def test_with_every_pin_no_job_measures_and_a_pod_is_told_which_files_to_expect(simulated):
    space = simulated
    space.deploy(**space.pins())
    space.edit(model={"uri": "pvc://models/green"})
    assert "not the model that was measured" in space.reaches("Stalled", "PodFailing")
    assert (space.node.jobs_run, space.ask()["model"]) == ([], "red")


def test_another_registrys_digest_is_taken_only_if_the_images_own_has_it_too(simulated):
    space = simulated
    copied, pushed = "mirror.example/copied:1", "mirror.example/pushed:1"
    theirs = f"docker.io/makers/engine@sha256:{'c' * 64}"
    space.node.registry |= {copied: theirs, pushed: theirs}
    space.node.other_digests |= {
        f"mirror.example/copied@sha256:{'c' * 64}",
        f"mirror.example/pushed@sha256:{'d' * 64}",
    }
    revision = space.deploy(replicas=0, engine={"image": copied})["revision"]
    assert theirs.endswith(revision["imageDigest"])

    space.edit(engine={"image": pushed})
    assert f"knows {pushed} as {theirs}" in space.reaches("Stalled", "MeasureFailed")
    assert space.revision == revision["id"]
    space.edit(engine={"image": f"{pushed}@sha256:{'d' * 64}"})
    assert space.ready()["revision"]["imageDigest"] == f"sha256:{'d' * 64}"


@pytest.mark.parametrize(("runtime", "believed"), [("containerd", True), ("cri-o", False)])
def test_a_digest_under_the_images_own_name_is_believed_only_of_containerd(runtime, believed):
    digest, plan = f"sha256:{'c' * 64}", World().plan
    probe = {"name": "engine-image", "imageID": f"own/engine@{digest}"}
    pod = {"status": {"initContainerStatuses": [probe | {"containerID": f"{runtime}://1"}]}}
    found = digest_of(plan, "own/engine:1", pod, retry=timedelta(minutes=2))
    checked = any(child["kind"] == "Job" for child in plan.children)
    assert (found == digest, checked) == (believed, not believed)
