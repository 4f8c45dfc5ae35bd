"""A namespace at the `restricted` level, with tenants, models and ways to look at a resource."""

import base64
import contextlib
import json
import secrets
import threading
import time
import urllib.error
import urllib.request
from functools import cache, cached_property
from pathlib import Path

from redis import Redis

from devcluster import images
from devcluster.client import OPERATOR_NAMESPACE
from devcluster.node.images import Image
from kvseal import Keyring
from kvseal.core.boundary import tenant_label
from kvseal_operator.cluster.api import Api, path
from tests.support.processes import eventually

STAND_IN = Path(__file__).with_name("stand_in")
ENGINE = "localhost/stand-in:1"
SID = "SecureInferenceDeployment"
KEYS = {"acme": "sk-Aq81vN3xT0pLw6Rc", "zephyr": "sk-Zr57mK2bW9hJd4Ue"}
SHARED_STORE = "redis://kv-store.default:6379"
PATIENCE = 180
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def stand_in_image(name=ENGINE, digit="1", engine="vllm"):
    """Its Python has kvseal's dependencies, and no kvseal."""
    base = images.DEPENDENCIES.ensure()
    return Image(
        name=name,
        digest=f"sha256:{digit * 64}",
        paths=[*images.python_of(base), str(STAND_IN)],
        env={"PATH": f"{STAND_IN}/bin:{base}/bin:/usr/bin:/bin", "STAND_IN_FOR": engine},
    )


def write_model(folder, flavour):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_text(flavour)
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer.json").write_text("{}")
    return folder


def merged(base, change):
    """As a JSON merge patch does."""
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    both = base | {key: merged(base.get(key), value) for key, value in change.items()}
    return {key: value for key, value in both.items() if value is not None}


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def manifest(name="chat", **spec):
    usual = {
        "model": {"uri": "pvc://models/red", "name": "chat"},
        "engine": {"image": ENGINE},
        "identity": {"apiKeys": {"secretName": "tenants"}},
        # So long that no conversation's epoch turns during a test.
        "cache": {"store": {"url": SHARED_STORE}, "epoch": "99999h"},
    }
    kind = {"apiVersion": "kvseal.io/v1alpha1", "kind": SID}
    return kind | {"metadata": {"name": name}, "spec": merged(usual, spec)}


def until(check):
    return eventually(check, timeout=PATIENCE, interval=0.25)


@cache
def _exposed(cluster, service):
    return cluster.expose(service)


class Space:
    def __init__(self, cluster, name=None, labels=None):
        self.name = name or f"test-{secrets.token_hex(3)}"
        self.cluster = cluster.within(self.name)
        self.trusted = None  # an SSL context, if the gate speaks HTTPS
        self.api = Api.connect(str(cluster.kubeconfig))
        labels = {"pod-security.kubernetes.io/enforce": "restricted", **(labels or {})}
        self.api.call(
            "POST", path("Namespace", None), {"metadata": {"name": self.name, "labels": labels}}
        )
        self.put_secret("tenants", KEYS)
        self.models = self.claim("models")
        for flavour in ("red", "green", "blue", "unloadable"):
            write_model(self.models / flavour, flavour)

    def claim(self, name):
        """A new claim, and the folder that backs it."""
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        uid = self.create("PersistentVolumeClaim", name, spec=spec)["metadata"]["uid"]
        volume = until(lambda: self.api.get("PersistentVolume", None, f"pvc-{uid}"))
        return Path(volume["spec"]["hostPath"]["path"])

    def create(self, kind, name, labels=None, **fields):
        version = "kvseal.io/v1alpha1" if kind == "CachePurge" else "v1"
        metadata = {"name": name, "namespace": self.name, "labels": labels}
        return self.api.create(
            {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}
        )

    def get(self, kind, name="chat"):
        return self.api.get(kind, self.name, name)

    def list(self, kind, **query):
        return self.api.list(kind, self.name, **query)

    def patch(self, kind, name, change):
        return self.api.patch(kind, self.name, name, change)

    def delete(self, kind, name="chat"):
        self.api.call("DELETE", path(kind, self.name, name))

    def put_secret(self, name, entries):
        data = {key: value and encoded(value) for key, value in entries.items()}
        if self.get("Secret", name):
            self.patch("Secret", name, {"data": data})
        else:
            self.create("Secret", name, data=data)

    def serve(self, name, image, command, port):
        """A pod that sees the models in /models, behind a Service."""
        container = {
            "name": name,
            "image": image,
            "command": command,
            "securityContext": RESTRICTED,
            "volumeMounts": [{"name": "models", "mountPath": "/models"}],
            "readinessProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1},
        }
        volume = {"name": "models", "persistentVolumeClaim": {"claimName": "models"}}
        spec = {"containers": [container], "volumes": [volume], "terminationGracePeriodSeconds": 0}
        until(lambda: self.get("ServiceAccount", "default"))
        self.create("Pod", name, {"app": name}, spec=spec)
        self.create("Service", name, spec={"selector": {"app": name}, "ports": [{"port": port}]})
        self.cluster.kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=120s")

    def own_store(self, name):
        command = ["redis-server", "--save", "", "--protected-mode", "no"]
        self.serve(name, images.REDIS, command, 6379)
        return f"redis://{name}:6379"

    def apply(self, **spec):
        self.cluster.apply(manifest(**spec))

    def deploy(self, **spec):
        self.apply(**spec)
        return self.ready()

    def edit(self, **spec):
        self.patch(SID, "chat", {"spec": spec})

    def annotate(self, key, value):
        self.patch(SID, "chat", {"metadata": {"annotations": {key: value}}})

    def poke(self):
        """Spare a test the wait for the operator's next look at a user's Secret or file."""
        self.annotate("test/poke", secrets.token_hex(4))

    def plugin(self, *args):
        return self.cluster.kvseal(*args)

    @property
    def status(self):
        return self.get(SID)["status"]

    @property
    def revision(self):
        return self.status["revision"]["id"]

    def reaches(self, kind, reason=None):
        """Wait for a condition to hold for the present spec, and return its message."""

        def check():
            sid = self.get(SID)
            assert sid["status"]["observedGeneration"] == sid["metadata"]["generation"]
            (found,) = (c for c in sid["status"]["conditions"] if c["status"] == "True")
            assert (found["type"], found["reason"]) == (kind, reason or found["reason"]), found
            return found["message"]

        return until(check)

    def ready(self):
        self.reaches("Ready")
        return self.status

    def pods(self):
        return self.list("Pod", labelSelector="kvseal.io/name=chat")

    def admin(self, pod, route):
        """Read a route of a pod's admin port, with the token that the pod's annotation gives."""
        token = pod["metadata"].get("annotations", {}).get("kvseal.io/admin-token")
        url = f"{path('Pod', self.name, pod['metadata']['name'])}:8001/proxy{route}"
        return self.api.text(url, {"token": token} if token else None)

    def lifetimes(self):
        """What would change if any serving pod were replaced, or any container restarted."""
        return {
            pod["metadata"]["uid"]: [c["restartCount"] for c in pod["status"]["containerStatuses"]]
            for pod in self.pods()
            if "deletionTimestamp" not in pod["metadata"]
        }

    def env(self, container="engine"):
        spec = self.get("Deployment")["spec"]["template"]["spec"]
        found = next(c for c in spec["containers"] if c["name"] == container)
        return {entry["name"]: entry.get("value") for entry in found["env"]}

    def ring(self):
        data = self.get("Secret", "chat-keyring")["data"]
        return Keyring.loads(base64.b64decode(data["keyring.json"]))

    def purge(self, name="asked", **what):
        self.create("CachePurge", name, spec={"target": "chat", "reason": "a test", **what})

    def ended_purge(self, **spec):
        """Wait for the purge whose spec has these fields to end, and return its status."""

        def check():
            for purge in self.list("CachePurge"):
                if spec.items() <= purge["spec"].items() and "outcome" in purge["status"]:
                    return purge["status"]
            return None

        return until(check)

    @cached_property
    def url(self):
        host, port = self.cluster.expose("chat")
        return f"{'https' if self.trusted else 'http'}://{host}:{port}/v1/completions"

    def ask(self, tenant="acme", prompt="hello", tenths=0, headers=None):
        body = {"model": "chat", "prompt": prompt, **({"max_tokens": tenths} if tenths else {})}
        given = {"Authorization": f"Bearer {KEYS[tenant]}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            self.url, json.dumps(body).encode(), given | (headers or {})
        )
        direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self.trusted)
        )
        with direct.open(request, timeout=PATIENCE) as reply:
            return json.load(reply)

    def refusal(self, *args, **kwargs):
        try:
            self.ask(*args, **kwargs)
        except urllib.error.HTTPError as error:
            with error:
                return error.code
        return None

    def caches(self, tenant="acme"):
        prompt = secrets.token_hex(8)
        assert not self.ask(tenant, prompt)["hit"]
        return self.ask(tenant, prompt)["hit"]

    @contextlib.contextmanager
    def traffic(self, tenant="zephyr"):
        """Requests go on throughout the block, and none may fail."""
        replies, failures, done = [self.ask(tenant, "steady")], [], threading.Event()

        def send():
            while not done.wait(0.1):
                try:
                    replies.append(self.ask(tenant, "steady", tenths=1))
                except Exception as error:
                    failures.append((time.strftime("%X"), error))

        sender = threading.Thread(target=send)
        sender.start()
        try:
            yield replies
        finally:
            done.set()
            sender.join()
        assert not failures

    def entries(self, prefix=None, store=None):
        """The resource's store keys, each as (revision, tenant label, generation)."""
        prefix = prefix or self.env()["KVSEAL_STORE_PREFIX"]
        with self.redis(store) as redis:
            return [tuple(key.split(":")[2:5]) for key in redis.scan_iter(f"kv:{prefix}:*")]

    def store_keys(self, tenant):
        with self.redis() as redis:
            return redis.keys(f"kv:*:{tenant_label(self.ring(), tenant)}:*")

    def redis(self, store=None):
        owner = self.cluster if store else self.cluster.within("default")
        return Redis(*_exposed(owner, store or "kv-store"), decode_responses=True)

    def forget(self):
        """Empty the stand-in's own cache, so that it next reads the store."""
        self.ask(prompt="!forget", headers={"X-Kvseal-Agent": "test"})

    @contextlib.contextmanager
    def node_in(self, region):
        def relabel(value):
            labels = {"topology.kubernetes.io/region": value}
            self.api.call("PATCH", path("Node", None, "dev"), {"metadata": {"labels": labels}})

        relabel(region)
        try:
            yield
        finally:
            relabel("local")

    def operator_log(self):
        selected = ("--selector=app.kubernetes.io/name=kvseal-operator", "--tail=-1")
        return self.cluster.within(OPERATOR_NAMESPACE).kubectl("logs", *selected)

    def audit(self, event):
        lines = map(json.loads, self.operator_log().splitlines())
        return [n for n in lines if (n.get("namespace"), n.get("event")) == (self.name, event)]

    def close(self):
        self.api.unless_gone("DELETE", path("Namespace", None, self.name))
