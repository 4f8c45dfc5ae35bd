"""A cluster that runs the chart, and what it had to say when a test on it fails."""

import contextlib
from pathlib import Path

import pytest

from devcluster import images
from devcluster.client import OPERATOR_NAMESPACE, Client, CommandFailed
from devcluster.cluster import dev_cluster

RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# The env of a vLLM that serves a tiny model.
QUICK_VLLM = [
    {"name": "OMP_NUM_THREADS", "value": "1"},
    # Or the first request for log probabilities waits for a compiler.
    {"name": "TORCHDYNAMO_DISABLE", "value": "1"},
    # The worker then shares the scheduler's process, as on one GPU, and starts sooner.
    {"name": "VLLM_ENABLE_V1_MULTIPROCESSING", "value": "0"},
]


def pytest_addoption(parser):
    group = parser.getgroup("kvseal", "running tests/e2e on a real cluster")
    group.addoption("--kubeconfig", type=Path, help="a cluster on which to install the chart")
    group.addoption("--image", default=images.KVSEAL, help="kvseal's image, as it can pull it")


@contextlib.contextmanager
def with_operator(*values, kubeconfig=None, image=images.KVSEAL):
    with contextlib.nullcontext(Client(kubeconfig)) if kubeconfig else dev_cluster() as cluster:
        cluster.apply(restricted(OPERATOR_NAMESPACE))
        cluster.install_operator(image, *values)
        yield cluster


def restricted(name):
    metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def admin_token(pod):
    """What a pod's metrics ask for. The operator's pods have no annotation, and take their uid."""
    about = pod["metadata"]
    return about.get("annotations", {}).get("kvseal.io/admin-token", about["uid"])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    values = getattr(item, "funcargs", {}).values() if report.failed else ()
    clusters = (getattr(value, "cluster", None) for value in values)
    for cluster in {cluster for cluster in clusters if isinstance(cluster, Client)}:
        report.sections += _evidence(cluster)
    return report


def _evidence(cluster):
    logs = ("logs", "--all-containers", "--prefix", "--ignore-errors", "--tail=12")
    operator = cluster.within(OPERATOR_NAMESPACE)
    for client, *command in (
        (cluster, "get", "sid,cachepurges,pods,jobs", "--output=wide"),
        (cluster, "events", "--types=Warning"),
        (cluster, *logs, "--selector=kvseal.io/part-of"),
        (operator, *logs, "--selector=app.kubernetes.io/name=kvseal-operator"),
    ):
        with contextlib.suppress(CommandFailed):
            yield f"kubectl {' '.join(command)}", client.kubectl(*command)
