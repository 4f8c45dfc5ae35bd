"""What a user would do with the examples, one step a method. Each returns what it saw."""

import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import yaml
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis

from devcluster.client import Client, CommandFailed
from devcluster.demo import stock
from devcluster.demo.asking import Tenant
from devcluster.setup.cache import CHECKOUT
from kvseal_operator.cluster.api import Api, path

EXAMPLES = CHECKOUT / "examples"
PATIENCE_SECONDS = 900
SID = "SecureInferenceDeployment"
T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    key: str
    ttl: int
    value: bytes


class Steps:
    def __init__(self, cluster: Client, image: str, progress: Callable[[str], None]) -> None:
        self.cluster = cluster
        self.keys = {name: secrets.token_hex(24) for name in ("acme", "zephyr")}
        self._image = image
        self._progress = progress
        # Waiting through kubectl would take a tenth of a core.
        self._api = Api.connect(str(cluster.kubeconfig))
        self._expose = cache(cluster.expose)

    def example(self, file: Path) -> dict[str, Any]:
        resource: dict[str, Any] = yaml.safe_load(file.read_text())
        return resource

    def apply(self, folder: Path) -> str:
        return self.cluster.kubectl("apply", "--filename", folder)

    def apply_examples(self, folder: Path = EXAMPLES) -> str:
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "chat-tenants"}}
        applied = self.cluster.apply(secret | {"stringData": self.keys})
        return applied + self.apply(folder)

    def swap_model(self) -> str:
        return self.apply(EXAMPLES / "model-swap")

    def hold_epoch(self) -> None:
        """Make the epoch so long that none ends, and empties a cache, between two requests."""
        patch = json.dumps({"spec": {"cache": {"epoch": "99999h"}}})
        self.cluster.kubectl("patch", "sid", "chat", "--type=merge", "--patch", patch)

    def scale(self, replicas: int) -> str:
        return self.cluster.kubectl("scale", "sid", "chat", f"--replicas={replicas}")

    def settle(self, replicas: int) -> None:
        """Wait until there are so many pods, and their gates have found each other."""

        def check() -> tuple[bool, str]:
            if len(self._pods()) != replicas:
                return False, "waiting for a pod to drain"
            return self.metric("kvseal_gate_siblings") == replicas * (replicas - 1), ""

        self.ready()
        self._wait(check)

    def metric(self, name: str, **labels: str) -> float:
        """Its sum over the pods."""
        total = 0.0
        for about in (pod["metadata"] for pod in self._pods()):
            url = f"{path('Pod', self.cluster.namespace, about['name'])}:8001/proxy/metrics"
            text = self._api.text(url, {"token": about["annotations"]["kvseal.io/admin-token"]})
            samples = (one for of in text_string_to_metric_families(text) for one in of.samples)
            total += sum(
                s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
            )
        return total

    def start_stock(self) -> None:
        self.cluster.apply(
            *stock.stock_engine(self.example(EXAMPLES / "chat.yaml")["spec"], self._image)
        )

    def stop_stock(self) -> None:
        self.cluster.kubectl("delete", "pod", stock.NAME, "--ignore-not-found")

    def ready(self) -> dict[str, Any]:
        """Wait for the resource's present spec to be served, and return its status."""

        def check() -> tuple[dict[str, Any] | None, str]:
            sid = self._api.call("GET", path(SID, self.cluster.namespace, "chat"))
            status = sid["status"]
            if status["observedGeneration"] != sid["metadata"]["generation"]:
                return None, "waiting for the operator"
            state = next(found for found in status["conditions"] if found["status"] == "True")
            if state["type"] == "Stalled":
                raise CommandFailed(f"the resource is stalled: {state['message']}")
            return status if state["type"] == "Ready" else None, state["message"]

        return self._wait(check)

    def purge_of(self, revision: str) -> dict[str, Any]:
        def check() -> tuple[dict[str, Any] | None, str]:
            for purge in self._api.list("CachePurge", self.cluster.namespace):
                if purge["spec"].get("revision") == revision:
                    status = purge["status"]
                    return purge if "outcome" in status else None, status.get("message", "")
            return None, "waiting for the old revision's last pod to go"

        return self._wait(check)

    def tenants(self) -> tuple[Tenant, Tenant]:
        """acme and zephyr, each with its own key."""
        return self._tenants_of("chat")

    def stock_tenants(self) -> tuple[Tenant, Tenant]:
        timeout = f"--timeout={PATIENCE_SECONDS}s"
        self.cluster.kubectl("wait", f"pod/{stock.NAME}", "--for=condition=Ready", timeout)
        return self._tenants_of(stock.NAME)

    def pod(self) -> dict[str, Any]:
        return next(pod for pod in self._pods() if "deletionTimestamp" not in pod["metadata"])

    def stamps(self) -> dict[str, str]:
        engine = next(c for c in self.pod()["spec"]["containers"] if c["name"] == "engine")
        return {entry["name"]: entry.get("value", "") for entry in engine["env"]}

    def lifetime(self) -> tuple[str, int]:
        """The pod's name and how often its containers have restarted."""
        pod = self.pod()
        restarts = sum(found["restartCount"] for found in pod["status"]["containerStatuses"])
        return pod["metadata"]["name"], restarts

    def store(self) -> Redis:
        return Redis(*self._expose("kv-store"))

    def entries(self, revision: str) -> list[Entry]:
        with self.store() as redis:
            store: Any = redis
            keys = sorted(store.scan_iter(f"kv:*:{revision}:*"))
            return [Entry(key.decode(), store.ttl(key), store.get(key)) for key in keys]

    def saved_entries(self, revision: str) -> list[Entry]:
        """Saves run behind the replies, so the first may still be on its way."""
        return self._wait(lambda: (self.entries(revision), "waiting for the engine's saves"))

    def _pods(self) -> list[dict[str, Any]]:
        return self._api.list("Pod", self.cluster.namespace, labelSelector="kvseal.io/name=chat")

    def _tenants_of(self, service: str) -> tuple[Tenant, Tenant]:
        host, port = self._expose(service)
        url = f"http://{host}:{port}/v1"
        return Tenant(url, self.keys["acme"]), Tenant(url, self.keys["zephyr"])

    def _wait(self, check: Callable[[], tuple[T | None, str]]) -> T:
        deadline, shown = time.monotonic() + PATIENCE_SECONDS, ""
        while True:
            result, note = check()
            if result:
                return result
            if note and note != shown:
                self._progress(shown := note)
            if time.monotonic() > deadline:
                raise CommandFailed(f"gave up after {PATIENCE_SECONDS} s: {note}")
            time.sleep(0.5)
