import contextlib

import pytest

from devcluster import images
from devcluster.client import OPERATOR_NAMESPACE
from devcluster.cluster import registry_of
from devcluster.node.images import push
from devcluster.setup.cache import CHECKOUT
from tests.operator.simulated.simulation import Simulation
from tests.operator.space import OPERATORS, Space, stand_in_image
from tests.support.cluster import with_operator


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    if "cluster" in item.fixturenames:
        item.add_marker(pytest.mark.cluster)
        item.add_marker(pytest.mark.xdist_group("operator"))


@pytest.fixture
def simulated(tmp_path, monkeypatch, caplog):
    with contextlib.closing(Simulation(tmp_path / "models", monkeypatch, caplog)) as simulation:
        yield simulation


@pytest.fixture(scope="package")
def cluster():
    with with_operator() as cluster:
        push(registry_of(cluster), stand_in_image())
        cluster.kubectl("apply", "--filename", CHECKOUT / "examples" / "store.yaml")
        cluster.kubectl("rollout", "status", "deployment/kv-store")
        yield cluster


@pytest.fixture
def space(cluster):
    with contextlib.closing(Space(cluster)) as space:
        yield space


@pytest.fixture(scope="module")
def module_space(cluster):
    with contextlib.closing(Space(cluster)) as space:
        yield space


@pytest.fixture(scope="package")
def shared_space(cluster):
    space = Space(cluster)
    space.deploy(replicas=2, **space.pins())
    return space


@pytest.fixture
def live(shared_space):
    """Two pods that tests share, and leave as they were. None may restart, and no request fail."""
    shared_space.ready()
    before = shared_space.lifetimes()
    with shared_space.traffic():
        yield shared_space
    assert shared_space.lifetimes() == before


@pytest.fixture(scope="module")
def without_chart(cluster):
    """No operator runs, until a test installs the chart or the module ends."""
    system = cluster.within(OPERATOR_NAMESPACE)
    system.helm("uninstall", "kvseal", "--wait")
    system.kubectl("wait", "pods", "--selector", OPERATORS, "--for=delete", "--timeout=3m")
    # The leader lost its rights before it could resign, and the next would wait for the lease.
    system.kubectl("delete", "leases", "--all")
    yield system
    if not system.get("deployments")["items"]:
        system.install_operator(images.KVSEAL)
