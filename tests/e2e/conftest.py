import secrets

import pytest

from devcluster import images
from devcluster.cluster import registry_of
from devcluster.node.images import push
from tests.e2e import watching
from tests.e2e.tiny import TinySteps
from tests.support.cluster import restricted, with_operator


@pytest.fixture(scope="module")
def steps(request):
    """The examples, applied in a new namespace, beside a stock engine and a Prometheus."""
    kubeconfig, image = (request.config.getoption(name) for name in ("kubeconfig", "image"))
    with with_operator(kubeconfig=kubeconfig, image=image) as cluster:
        namespace = f"kvseal-e2e-{secrets.token_hex(3)}"
        cluster.apply(restricted(namespace))
        try:
            steps = TinySteps(cluster.within(namespace), image, print)
            steps.upload_models()
            steps.apply_examples()
            steps.hold_epoch()
            steps.start_stock()
            if not kubeconfig:
                push(registry_of(cluster), images.program_image(images.PROMETHEUS, "prometheus"))
            steps.prometheus = watching.Prometheus(steps.cluster)
            steps.ready()
            yield steps
        finally:
            cluster.kubectl("delete", "namespace", namespace, "--wait=false")
