"""`make cluster`: a dev cluster with the chart installed, for trying things by hand."""

import shlex
import signal
import sys
from pathlib import Path

from devcluster import images
from devcluster.client import Client
from devcluster.cluster import dev_cluster
from devcluster.setup.programs import program


def run() -> None:
    print("Starting etcd, Kubernetes and a local node, and installing the chart", flush=True)
    with dev_cluster() as cluster:
        cluster.install_operator(images.KVSEAL)
        print("The cluster stays up until Ctrl-C. In another terminal:")
        print(f"  {exports(cluster)}", flush=True)
        signal.pause()


def exports(cluster: Client) -> str:
    """The line that gives a shell this cluster, kubectl, Helm and the plugin."""
    tools = shlex.quote(f"{Path(sys.executable).parent}:{program('kubectl').parent}")
    return f'export KUBECONFIG={shlex.quote(str(cluster.kubeconfig))} PATH={tools}:"$PATH"'
