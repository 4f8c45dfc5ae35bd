"""Starting and stopping a dev cluster."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from devcluster import images
from devcluster.client import Client, CommandFailed
from devcluster.node.images import REGISTRY, push
from devcluster.setup.cache import CHECKOUT, SetupError
from devcluster.setup.sglang import SGLANG, chosen_sglang

OWN_NAMESPACES = ("--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc")
START_SECONDS = 300


@contextlib.contextmanager
def dev_cluster() -> Iterator[Client]:
    """A new cluster. Nothing of it outlives the block, or this process."""
    with tempfile.TemporaryDirectory(prefix="devcluster-", ignore_cleanup_errors=True) as folder:
        state = Path(folder)
        push(
            state / REGISTRY, images.kvseal_image(state), images.vllm_image(), images.redis_image()
        )
        # The tests install it. The demo does without, and is spared the download.
        if chosen_sglang() or SGLANG.cached:
            push(state / REGISTRY, images.sglang_image())
        with (state / "node.log").open("wb") as log:
            cluster = subprocess.Popen(
                ["unshare", *OWN_NAMESPACES, sys.executable, "-m", "devcluster.serve", state],
                cwd=CHECKOUT,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            client = Client(state / "kubeconfig")
            _wait_until_up(client, cluster, state)
            yield client
        finally:
            try:
                cluster.communicate(timeout=10)
            except subprocess.TimeoutExpired:
                cluster.kill()


def registry_of(cluster: Client) -> Path:
    return cluster.kubeconfig.with_name(REGISTRY)


def _wait_until_up(client: Client, cluster: subprocess.Popen[bytes], state: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while cluster.poll() is None and time.monotonic() < deadline:
        # Without its kubeconfig, kubectl would try a default address that is not ours.
        if client.kubeconfig.exists() and client.kubeconfig.stat().st_size:
            with contextlib.suppress(CommandFailed):
                client.get("serviceaccount", "default")
                if not client.get("node", "dev")["spec"].get("taints"):
                    return
        time.sleep(0.5)
    kept = shutil.copytree(
        state,
        tempfile.mkdtemp(prefix="devcluster-logs-"),
        ignore=lambda _, names: [name for name in names if not name.endswith(".log")],
        dirs_exist_ok=True,
    )
    last = (state / "node.log").read_text().strip().rpartition("\n")[2]
    raise SetupError(f"the dev cluster did not start ({last}); its logs are in {kept}")
