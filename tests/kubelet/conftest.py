import secrets

import pytest

from devcluster.demo.steps import Steps
from tests.support.cluster import restricted, with_operator


@pytest.fixture(scope="package")
def image(request):
    """kvseal's own, which also serves wherever any small image with a Python will do."""
    return request.config.getoption("image")


@pytest.fixture(scope="package")
def cluster(request, image):
    if not (kubeconfig := request.config.getoption("kubeconfig")):
        pytest.fail("these tests need a real node; run `make test-external`")
    with with_operator(kubeconfig=kubeconfig, image=image) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def namespace(cluster):
    name = f"kubelet-{secrets.token_hex(3)}"
    cluster.apply(restricted(name))
    yield cluster.within(name)
    cluster.kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture(scope="module")
def steps(namespace, image):
    """The examples, served by real vLLM."""
    steps = Steps(namespace, image, print)
    steps.apply_examples()
    steps.hold_epoch()
    steps.ready()
    return steps
