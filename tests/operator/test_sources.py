"""Where models come from."""

import shutil
from dataclasses import replace
from datetime import timedelta

import pytest

from devcluster import images
from devcluster.cluster import registry_of
from devcluster.node.images import push
from kvseal.provenance.fingerprint import fingerprint
from kvseal_operator.plan.digest import digest_of
from tests.operator.space import ENGINE, STAND_IN, stand_in_image, until, write_model
from tests.operator.world import World

FIRST, SECOND = "a" * 40, "b" * 40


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
    assert {space.ask()["model"] for _ in range(12)} == {"first"}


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
        "adapters": [{"name": "legal", "uri": "s3://bucket/legal"}],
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


def test_with_every_pin_no_job_measures_and_a_pod_refuses_other_files(space):
    measured = fingerprint(space.models / "red")
    pins = {"weightsSha256": measured.weights, "tokenizerSha256": measured.tokenizer}
    space.deploy(model=pins, engine={"image": f"{ENGINE}@sha256:{'1' * 64}"})
    assert "Job" not in {event["involvedObject"]["kind"] for event in space.list("Event")}
    space.edit(model={"uri": "pvc://models/green"})
    until(lambda: "not the model that was measured" in str(space.pods()))
    assert space.ask()["model"] == "red"


def test_another_registrys_digest_is_taken_only_if_the_images_own_has_it_too(space):
    copied, pushed = "mirror.example/copied:1", "mirror.example/pushed:1"
    theirs = f"docker.io/makers/engine@sha256:{'c' * 64}"
    for name, digit in ((copied, "c"), (pushed, "d")):
        push(registry_of(space.cluster), replace(stand_in_image(name, digit), held_as=theirs))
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
