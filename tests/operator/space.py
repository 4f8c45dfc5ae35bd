"""A namespace at the `restricted` level, with tenants, models and ways to look at a resource."""

import base64
import contextlib
import io
import json
import secrets
import sys
import threading
import time
import urllib.error
import urllib.request
from functools import cache, cached_property
from pathlib import Path
from unittest import mock

from redis import Redis

from devcluster import images
from devcluster.client import OPERATOR_NAMESPACE, CommandFailed
from devcluster.node.images import Image
from kvseal import Keyring
from kvseal.core.boundary import tenant_label
from kvseal.provenance.fingerprint import fingerprint
from kvseal_operator import kubectl
from kvseal_operator.cluster.api import Api, path
from tests.support.cluster import RESTRICTED
from tests.support.processes import eventually

STAND_IN = Path(__file__).with_name("stand_in")
ENGINE = "localhost/stand-in:1"
DIGEST = f"sha256:{'1' * 64}"
SID = "SecureInferenceDeployment"
KEYS = {"acme": "sk-Aq81vN3xT0pLw6Rc", "zephyr": "sk-Zr57mK2bW9hJd4Ue"}
SHARED_STORE = "redis://kv-store.default:6379"
OPERATORS = "app.kubernetes.io/name=kvseal-operator"
PATIENCE = 180


def stand_in_image():
    """Its Python has kvseal's dependencies, and no kvseal."""
    base = images.DEPENDENCIES.ensure()
    return Image(
        name=ENGINE,
        digest=DIGEST,
        paths=[*images.python_of(base), str(STAND_IN)],
        env={"PATH": f"{STAND_IN}/bin:{base}/bin:/usr/bin:/bin"},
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


def run_plugin(*args):
    """Run the kubectl plugin in this process, which spares its start. The runbooks use kubectl."""
    out, err = io.StringIO(), io.StringIO()
    with mock.patch.multiple(sys, stdin=io.StringIO(), stdout=out, stderr=err):
        try:
            status = kubectl.main([str(word) for word in args])
        except SystemExit as stopped:
            status = stopped.code
    if status:
        raise CommandFailed(err.getvalue().strip() or out.getvalue().strip() or status)
    return out.getvalue()


@cache
def _exposed(cluster, service):
    return cluster.expose(service)


class Namespace:
    """What a test does through the API, whether the cluster is real or simulated."""

    def __init__(self, name, api):
        self.name, self.api = name, api

    def furnish(self, models):
        self.put_secret("tenants", KEYS)
        self.models = models
        for flavour in ("red", "green", "blue", "unloadable"):
            write_model(models / flavour, flavour)

    def create(self, kind, name, labels=None, **fields):
        version = "kvseal.io/v1alpha1" if kind in (SID, "CachePurge") else "v1"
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

    def pins(self, flavour="red"):
        """The parts of a spec that spare it every Job."""
        found = fingerprint(self.models / flavour)
        model = {"weightsSha256": found.weights, "tokenizerSha256": found.tokenizer}
        return {
            "model": model,
            "engine": {"image": f"{ENGINE}@{DIGEST}"},
            "region": "local",
            "rollout": {"dryRun": False},
        }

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

        return self.until(check)

    def ready(self):
        self.reaches("Ready")
        return self.status

    def pods(self):
        return self.list("Pod", labelSelector="kvseal.io/name=chat")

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

    @cached_property
    def store_prefix(self):
        return self.env()["KVSEAL_STORE_PREFIX"]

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

        return self.until(check)

    def reconciled(self):
        """Return once a whole reconcile has begun and ended. The edits change no child."""
        for every in ("25h", None):
            self.edit(keys={"rotateEvery": every})
            self.until(self._is_observed)

    def _is_observed(self):
        sid = self.get(SID)
        return sid["status"]["observedGeneration"] == sid["metadata"]["generation"]

    def caches(self, tenant="acme"):
        prompt = secrets.token_hex(8)
        assert not self.ask(tenant, prompt)["hit"]
        return self.ask(tenant, prompt)["hit"]

    def warmed(self, tenant="acme"):
        """Return a new prompt that is now cached."""
        prompt = secrets.token_hex(8)
        assert not self.ask(tenant, prompt)["hit"]
        assert self.ask(tenant, prompt)["hit"]
        return prompt

    def confirmed(self, **cache):
        wanted = {"confirmed": True, **cache}
        self.until(lambda: wanted.items() <= self.status["cache"].items())


class Space(Namespace):
    """A namespace of the dev cluster."""

    until = staticmethod(until)

    def __init__(self, cluster, name=None, labels=None):
        super().__init__(
            name or f"test-{secrets.token_hex(3)}", Api.connect(str(cluster.kubeconfig))
        )
        self.cluster = cluster.within(self.name)
        self.trusted = None  # an SSL context, if the gate speaks HTTPS
        labels = {"pod-security.kubernetes.io/enforce": "restricted", **(labels or {})}
        self.api.call(
            "POST", path("Namespace", None), {"metadata": {"name": self.name, "labels": labels}}
        )
        self.furnish(self.claim("models"))

    def claim(self, name):
        """A new claim, and the folder that backs it."""
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        uid = self.create("PersistentVolumeClaim", name, spec=spec)["metadata"]["uid"]
        volume = until(lambda: self.api.get("PersistentVolume", None, f"pvc-{uid}"))
        return Path(volume["spec"]["hostPath"]["path"])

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
        """With no dry run, unless it is asked for: each is one more pod to start."""
        spec["rollout"] = {"dryRun": False} | spec.get("rollout", {})
        self.cluster.apply(manifest(**spec))

    def plugin(self, *args):
        return run_plugin(*args, f"--kubeconfig={self.cluster.kubeconfig}", "-n", self.name)

    def admin(self, pod, route):
        """Read a route of a pod's admin port, with the token that the pod's annotation gives."""
        token = pod["metadata"].get("annotations", {}).get("kvseal.io/admin-token")
        url = f"{path('Pod', self.name, pod['metadata']['name'])}:8001/proxy{route}"
        return self.api.text(url, {"token": token} if token else None)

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

    @contextlib.contextmanager
    def traffic(self, tenant="zephyr"):
        """Requests go on throughout the block, and none may fail."""
        replies, failures, done = [self.ask(tenant, "steady")], [], threading.Event()

        def send():
            while not done.wait(0.2):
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

    def order(self, prompt):
        """Give every pod's stand-in an order, and return their replies.

        Each try has a boundary of its own, or all would be routed to one pod.
        """
        replies, count = {}, len(self.pods())

        def all_have_it():
            reply = self.ask("zephyr", prompt, headers={"X-Kvseal-Agent": secrets.token_hex(4)})
            replies[reply["pod"]] = reply
            return len(replies) == count

        eventually(all_have_it, timeout=PATIENCE, interval=0)
        return list(replies.values())

    def allows(self, user, verb, resource, group=""):
        """What the API server says of a user's right in this namespace."""
        resource, _, part = resource.partition("/")
        deed = {"verb": verb, "group": group, "resource": resource, "subresource": part}
        spec = {"user": user, "resourceAttributes": deed | {"namespace": self.name}}
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return self.api.call("POST", reviews, {"spec": spec})["status"]["allowed"]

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
        selected = (f"--selector={OPERATORS}", "--tail=-1")
        return self.cluster.within(OPERATOR_NAMESPACE).kubectl("logs", *selected)

    def audit(self, event):
        lines = map(json.loads, self.operator_log().splitlines())
        return [n for n in lines if (n.get("namespace"), n.get("event")) == (self.name, event)]

    def close(self):
        """End the resources' pods. A purge and the namespace's deletion would cost seconds."""
        for sid in self.list(SID):
            url = path(SID, self.name, sid["metadata"]["name"])
            self.api.unless_gone("DELETE", url)
            self.api.unless_gone("PATCH", url, {"metadata": {"finalizers": None}})
