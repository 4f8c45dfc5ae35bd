import contextlib
import os
import shutil
from dataclasses import replace

import pytest

from devcluster import images
from devcluster.client import OPERATOR_NAMESPACE
from devcluster.cluster import registry_of
from devcluster.node.images import push
from devcluster.setup.models import tiny_model
from tests.conformance import fixtures
from tests.conformance.fixtures import (  # noqa: F401
    engine,
    first,
    home,
    one_at_a_time,
    pytest_configure,
    salt,
    second,
    sockets,
    tenant,
)
from tests.nodes.on_cluster import pods
from tests.operator.space import OPERATORS
from tests.sglang import pod as sglang
from tests.support.cluster import with_operator
from tests.vllm import pod as vllm

ENGINE = os.environ["ENGINE"]
IMAGE, FLAVOUR, CLIENT, ARGS = {
    "vLLM": (images.vllm_image, vllm.VLLM, pods.Vllm, [*vllm.ENGINE_ARGS.split(), "-tp=2"]),
    "SGLang": (
        images.sglang_image,
        sglang.SGLANG,
        pods.Sglang,
        [*sglang.ENGINE_ARGS, "--tp-size=2"],
    ),
}[ENGINE]


def pytest_collection_modifyitems(items):
    fixtures.pytest_collection_modifyitems(items)
    items.sort(key=lambda item: "env" in item.fixturenames)


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    with with_operator() as cluster, contextlib.closing(pods.Site(cluster)) as site:
        image = pods.inspected_image(IMAGE(), FLAVOUR, tmp_path_factory.mktemp("plugins"))
        push(registry_of(cluster), image)
        for seed in (0, 1):
            shutil.copytree(tiny_model(seed), site.models / str(seed))
        mount = {"name": "inspection", "mountPath": pods.INSPECTION}
        volume = {"name": "inspection", "persistentVolumeClaim": {"claimName": "inspection"}}
        own = {"type": ENGINE, "image": image.name, "args": ARGS, "volumeMounts": [mount]}
        site.apply(
            model={"uri": "pvc://models/0", "name": vllm.NAME, "aliases": ["chat"]},
            engine=own | {"nodes": 2},
            podTemplate={"spec": {"volumes": [volume]}},
            cache={"store": {"url": site.store.url}},
            # Or two real replicas would be alive at once.
            rollout={"maxSurge": 0, "maxUnavailable": 1, "dryRun": True},
        )
        yield site


@pytest.fixture
def operated(site):
    """The engine that serves now, under the operator's policy."""
    site.ready()
    return pods.engine_in(site, CLIENT)


@pytest.fixture(scope="package")
def store(site):
    return site.store


@pytest.fixture(scope="package")
def env(site, tmp_path_factory):
    """The pods', with a keyring and a policy that are the suite's. The operator would undo them."""
    site.ready()
    system = site.cluster.within(OPERATOR_NAMESPACE)
    system.kubectl("scale", "deployments", "--all", "--replicas=0")
    system.kubectl("wait", "pods", "--selector", OPERATORS, "--for=delete", "--timeout=3m")
    own = vllm.mount(tmp_path_factory.mktemp("mounts"))
    site.ring().save(own["KVSEAL_KEYRING"])
    return site.env() | {name: own[name] for name in ("KVSEAL_KEYRING", "KVSEAL_POLICY")}


@pytest.fixture(scope="package")
def flavour(site, env):
    def serving(*_):
        return contextlib.nullcontext(pods.engine_in(site, CLIENT, pods.Mounts(site, env)))

    return replace(FLAVOUR, first=serving, second=serving)
