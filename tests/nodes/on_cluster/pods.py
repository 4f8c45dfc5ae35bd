"""A replica's pods and its store's, as the conformance suite wants an engine and a store.

The suite reaches their sockets and logs through the node's folders.
"""

import base64
import contextlib
import os
import secrets
import signal
import socket
import struct
import tempfile
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

from redis import Redis

from devcluster import images
from kvseal_operator.api import names
from kvseal_operator.plan.observed import containers, is_leaving, name_of
from tests.conformance.flavour import FORKING, PATIENT
from tests.nodes.replicas import RANKS, SHARED_CORES, TwoNodes
from tests.operator.space import Space, stand_in_image
from tests.sglang import pod as sglang
from tests.support.processes import eventually
from tests.vllm import pod as vllm
from tests.vllm.store import Store

IMAGE = "localhost/inspected:1"
INSPECTION = "/inspection"


def inspected_image(base, flavour, folder):
    """The engine's image, with the plugins that read its pool."""
    here, stand_in = Path(__file__).parent, stand_in_image()
    env = flavour.inspectable(folder, f"{INSPECTION}/pod.sock") | FORKING | PATIENT | SHARED_CORES
    env |= {"PLUGINS": env.pop("PYTHONPATH"), "STAND_IN_PATH": stand_in.env["PATH"]}
    # The dev cluster's images keep their ranks to loopback. The makers' do not.
    env |= {"GLOO_SOCKET_IFNAME": "eth0", "TORCHDYNAMO_DISABLE": "1"}
    return replace(
        base,
        name=IMAGE,
        paths=sorted({*base.paths, *stand_in.paths, str(here), str(folder)}),
        env=base.env | env | {"PATH": f"{here}:{base.env['PATH']}"},
    )


def listener_of(path):
    """The id of the process that listens on a Unix socket."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        (pid,) = struct.unpack("i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
    assert pid > 1
    return pid


class Site(Space):
    @staticmethod
    def until(check):
        return eventually(check, timeout=600, interval=1)

    def __init__(self, cluster):
        super().__init__(cluster)
        self.inspection = self.claim("inspection")
        self.store = StorePod(self)

    def redis(self, store=None):
        return Redis(unix_socket_path=str(self.store.socket_path), decode_responses=True)

    def replica(self):
        """The leader and the worker of the only one."""
        (leader,) = (pod for pod in self.pods() if not is_leaving(pod))
        return leader, self.get("Pod", f"{name_of(leader)}-1")

    def folder(self, pod):
        return self.cluster.kubeconfig.with_name("pods") / pod["metadata"]["uid"]


class StorePod(Store):
    """It is stopped by deleting its pod."""

    def __init__(self, site):
        self._site, self.ranks, self.socket_path = site, len(RANKS), site.models / "redis.sock"
        self.url = f"redis://store:6379?timeout={PATIENT['STORE_PATIENCE']}"
        self.client = Redis(unix_socket_path=str(self.socket_path))
        command = ["redis-server", "--save", "", "--protected-mode", "no"]
        site.serve("store", images.REDIS, [*command, "--unixsocket", "/models/redis.sock"], 6379)
        self._spec = site.get("Pod", "store")["spec"]

    @property
    def process(self):
        return SimpleNamespace(pid=listener_of(self.socket_path))

    def start(self):
        self._site.create("Pod", "store", {"app": "store"}, spec=self._spec)
        self._site.cluster.kubectl("wait", "pod/store", "--for=condition=Ready", "--timeout=120s")

    def stop(self):
        if self._site.get("Pod", "store"):
            process = Path(f"/proc/{self.process.pid}")
            self._site.delete("Pod", "store")
            eventually(lambda: not (process.exists() or self._site.get("Pod", "store")))


class Mounts:
    """Takes the suite's keyring and policy to the pods, as the operator would."""

    def __init__(self, site, env):
        self._site, self._lock = site, threading.Lock()
        self._keyring, self._policy = Path(env["KVSEAL_KEYRING"]), Path(env["KVSEAL_POLICY"])
        self.pods = site.replica()

    def deliver(self):
        with self._lock:
            wanted = ring, policy = self._keyring.read_bytes(), self._policy.read_bytes()
            if behind := [pod for pod in self.pods if self._mounted(pod) != wanted]:
                keys = {"keyring.json": base64.b64encode(ring).decode()}
                self._site.patch("Secret", "chat-keyring", {"data": keys})
                files = {"policy.json": policy.decode()}
                self._site.patch("ConfigMap", "chat-policy", {"data": files})
                nudge = {"metadata": {"annotations": {names.NUDGED: secrets.token_hex(4)}}}
                for pod in behind:
                    self._site.patch("Pod", name_of(pod), nudge)
                eventually(lambda: {*map(self._mounted, behind)} == {wanted}, interval=0.02)

    @contextlib.contextmanager
    def to_the_leader_alone(self):
        both, self.pods = self.pods, self.pods[:1]
        try:
            yield
        finally:
            self.pods = both

    def _mounted(self, pod):
        volumes = self._site.folder(pod) / "volumes"
        files = ("kvseal-keys/keyring.json", "kvseal-policy/policy.json")
        return tuple((volumes / file).read_bytes() for file in files)


class Run:
    """The present run of a pod's engine, as a `Popen`. `socket_path` leads to its process."""

    def __init__(self, site, pod, socket_path):
        self._site, self._name, self._socket_path = site, name_of(pod), socket_path
        self._id = containers(pod)["engine"].get("containerID")

    def poll(self):
        engine = containers(self._site.get("Pod", self._name))["engine"]
        if engine["containerID"] == self._id and "running" in engine["state"]:
            return None
        return engine["lastState"]["terminated"]["exitCode"]

    def wait(self, timeout):
        eventually(lambda: self.poll() is not None, timeout, interval=0.5)
        return self.poll()

    def terminate(self):
        os.kill(listener_of(self._socket_path), signal.SIGTERM)

    def kill(self):
        os.kill(listener_of(self._socket_path), signal.SIGKILL)


@dataclass(frozen=True)
class TwoPods(TwoNodes):
    mounts: Mounts | None = field(kw_only=True)
    """It delivers before each call, so that the suite's changes take effect at once."""

    def connect(self):
        self._deliver()
        return super().connect()

    def inspect(self, *call, rank=None):
        self._deliver()
        return super().inspect(*call, rank=rank)

    def _deliver(self):
        if self.mounts:
            self.mounts.deliver()


@dataclass(frozen=True)
class Vllm(TwoPods, vllm.Engine):
    pass


@dataclass(frozen=True)
class Sglang(TwoPods, sglang.Engine):
    pass


def engine_in(site, client, mounts=None):
    """Wait until the replica serves."""

    def serving():
        pods = site.replica()
        assert all(containers(pod)["gate" if pod is pods[0] else "engine"]["ready"] for pod in pods)
        return pods

    pods = site.until(serving)
    (leader, worker), path = map(site.folder, pods), site.inspection / "pod.sock"
    for left in (path, *site.inspection.glob("*.at-stop")):
        left.unlink(missing_ok=True)
    path.symlink_to(leader / "volumes/kvseal-socket/engine.sock")
    scratch = Path(tempfile.mkdtemp(dir=site.inspection))
    for rank, folder in enumerate((leader, worker)):
        # A run that was killed has left its own.
        newest = max(folder.glob("volumes/kvseal-tmp/kvseal-metrics-*"), key=os.path.getmtime)
        (scratch / str(rank)).mkdir()
        (scratch / str(rank) / newest.name).symlink_to(newest)
    return client(
        path,
        leader / "engine.log",
        Run(site, pods[0], path),
        worker=Run(site, pods[1], f"{path}.1"),
        worker_log=worker / "engine.log",
        scratch=scratch,
        mounts=mounts,
    )
