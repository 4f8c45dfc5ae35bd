"""What a measure Job learns from a real runtime, and from a real volume. No engine starts."""

import secrets

import pytest

from devcluster.client import CommandFailed
from devcluster.demo.steps import Steps
from devcluster.setup.models import OTHER_MODEL, model_folder
from kvseal.provenance.fingerprint import fingerprint
from tests.kubelet.pods import plain_pod, python
from tests.kubelet.registry import Registry
from tests.operator.space import manifest
from tests.support.cluster import RESTRICTED

pytestmark = pytest.mark.cluster


def new_claim(namespace, image, *files):
    """On a folder of the node's that belongs to root, as a new disk does."""
    name, host = f"v{secrets.token_hex(4)}", namespace.within("default")
    folder = {"path": f"/srv/{name}", "type": "DirectoryOrCreate"}
    plain_pod(host, name, image, {"runAsUser": 0}, hostPath=folder)
    for file in files:
        host.kubectl("exec", name, "--", "sh", "-c", f"echo '{{}}' > /mounted/{file}")
    host.kubectl("delete", "pod", name)
    both = {"accessModes": ["ReadWriteOnce"], "storageClassName": name}
    anywhere = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}
    volume = both | {
        "capacity": {"storage": "1Gi"},
        "local": {"path": folder["path"]},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
    }
    claim = both | {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
    named = {"apiVersion": "v1", "metadata": {"name": name}}
    namespace.apply(
        named | {"kind": "PersistentVolume", "spec": volume},
        named | {"kind": "PersistentVolumeClaim", "spec": claim},
    )
    return name


@pytest.fixture(scope="module")
def registry(image):
    return Registry(image)


@pytest.fixture(scope="module")
def model(namespace, image):
    key = f"--from-literal=acme={secrets.token_hex(24)}"
    namespace.kubectl("create", "secret", "generic", "tenants", key)
    files = "config.json", "tokenizer.json", "model.safetensors"
    return f"pvc://{new_claim(namespace, image, *files)}"


@pytest.fixture
def measure(namespace, model):
    def measure(image, **changes):
        spec = {"replicas": 0, "model": {"uri": model}, "cache": None, "engine": {"image": image}}
        namespace.apply(manifest(**spec | changes))
        return Steps(namespace, "", print).ready()["revision"]

    yield measure
    namespace.kubectl("delete", "sid", "chat")


def image_run_by(namespace):
    return namespace.get("deployment", "chat")["spec"]["template"]["spec"]["containers"][0]["image"]


def test_a_moved_tag_is_followed_only_on_a_restart_and_by_its_indexs_digest(
    namespace, measure, registry
):
    """A platform's own digest would not run on a node of another architecture."""
    name, image = "moving:1", f"{registry.host}/moving:1"
    first = registry.push_variant(name, secrets.token_hex(4))
    assert measure(image)["imageDigest"] == first

    second = registry.push_variant(name, secrets.token_hex(4))
    measure(image, engine={"image": image, "args": ["--dtype=float32"]})
    assert image_run_by(namespace) == f"{image}@{first}"

    # The node has the old image under that tag, and must not answer from it.
    namespace.kvseal("restart", "chat", "--wait")
    assert image_run_by(namespace) == f"{image}@{second}"


def test_the_digest_of_a_copy_in_another_registry_is_not_taken_for_the_images(
    namespace, measure, registry
):
    """A runtime gives one name for all the copies that it holds: the first in the alphabet."""
    mark, mirrored = secrets.token_hex(4), f"{registry.host}/mirror:1"
    theirs, ours = (registry.push_variant(name, mark) for name in ("makers:1", "mirror:1"))
    assert measure(f"{registry.host}/makers:1")["imageDigest"] == theirs

    with pytest.raises(CommandFailed, match="name the image by its digest"):
        measure(mirrored)
    assert image_run_by(namespace) == f"{registry.host}/makers:1@{theirs}"
    assert measure(f"{mirrored}@{ours}")["imageDigest"] == ours


def test_a_copy_that_kept_its_digest_is_accepted(namespace, measure, registry):
    digest = registry.push_variant("first:1", secrets.token_hex(4))
    registry.push_copy("first:1", "second:1")
    for name in ("first:1", "second:1"):
        assert measure(f"{registry.host}/{name}")["imageDigest"] == digest
    assert image_run_by(namespace) == f"{registry.host}/second:1@{digest}"


def test_a_new_volume_that_belongs_to_root_can_keep_the_downloads(namespace, measure, image):
    volume = {"persistentVolumeClaim": {"claimName": new_claim(namespace, image)}}
    plain_pod(namespace, "control", image, RESTRICTED, **volume)
    script = "import os; result = os.access('/mounted', os.W_OK)"
    assert not python(namespace, "control", "control", script)

    claim = new_claim(namespace, image)
    revision = measure(image, model={"uri": f"hf://{OTHER_MODEL}", "cacheClaimName": claim})
    assert revision["weightsSha256"] == fingerprint(model_folder(OTHER_MODEL)).weights
