"""Gathering the evidence from the store, the logs, the metrics, the events and the processes."""

import contextlib
import json
import math
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from devcluster.client import OPERATOR_NAMESPACE
from kvseal_operator.api import names
from kvseal_operator.cluster.api import path
from tests.soak import processes
from tests.soak.evidence import PREEMPTIONS, Entry, Span
from tests.soak.outages import OUTAGES
from tests.support.cluster import admin_token

LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{OPERATOR_NAMESPACE}/leases/kvseal-operator"


class Watcher:
    def __init__(self, space, store, seen):
        self._space, self._store, self._seen = space, store, seen
        self._files, self._scraped = {}, {}
        self._started = time.monotonic()

    @contextlib.contextmanager
    def watching(self):
        done = threading.Event()

        def repeat(look, seconds):
            while True:
                last = done.wait(seconds)
                with contextlib.suppress(*OUTAGES):
                    look()
                if last:
                    return

        paces = {self._logs: 0.25, self._entries: 2, self._pods: 3, self._events: 30}
        with ThreadPoolExecutor(len(paces)) as threads, contextlib.ExitStack() as self._open:
            looks = [threads.submit(repeat, *pace) for pace in paces.items()]
            try:
                yield
            finally:
                done.set()
                for look in looks:
                    look.result()

    def leader(self):
        holder = self._space.api.call("GET", LEASE)["spec"].get("holderIdentity", "")
        return holder.partition("_")[0]

    def metrics(self, pod, namespace=None, port=8001):
        url = path("Pod", namespace or self._space.name, pod)
        token = admin_token(self._space.api.call("GET", url))
        text = self._space.api.text(f"{url}:{port}/proxy/metrics", {"token": token})
        self._seen.search("metrics", text, time.monotonic())
        ours = re.findall(rf"^((?:kv|{PREEMPTIONS})\S+) (\S+)$", text, re.MULTILINE)
        return {series: float(value) for series, value in ours if "_created" not in series}

    def _logs(self):
        """From the node's own files, which stay readable after a pod or the API server has gone."""
        for log in self._space.cluster.kubeconfig.parent.glob("pods/*/*.log"):
            with contextlib.suppress(FileNotFoundError):
                if (inode := log.stat().st_ino) not in self._files:
                    pod = log.with_name("hosts").read_text().split()[3]
                    name = pod, log.name.partition(".")[0]
                    self._files[inode] = name, self._open.enter_context(log.open("rb"))
        for name, file in self._files.values():
            if new := file.read().decode(errors="replace"):
                # With some of what came before, since a read can end in the middle of a word.
                self._seen.search("logs", self._seen.logs[name][-32:] + new, time.monotonic())
                self._seen.logs[name] += new

    def _entries(self):
        now, redis, entries = time.monotonic(), self._store.primary, self._seen.entries
        keys = [key.decode() for key in redis.keys("kv*")]
        with redis.pipeline(transaction=False) as batch:
            for key in keys:
                batch.pttl(key).getrange(key, 0, 0 if key in entries else -1)
            replies = batch.execute()
        for key, ttl, value in zip(keys, replies[::2], replies[1::2], strict=True):
            self._seen.search("store", key + value.decode("latin-1"), now)
            before = entries.get(key, Entry(now, now, 0))
            ttl = math.inf if ttl == -1 else ttl / 1000
            entries[key] = Entry(before.first, now, max(ttl, before.ttl))

    def _pods(self):
        seen, running = self._seen, processes.containers(self._space.cluster)

        def weigh(pod, container):
            if pid := running.get((pod, container)):
                seen.memory[container, pod].append((time.monotonic(), processes.mebibytes(pid)))

        pods = self._space.pods()
        for pod in pods + self._space.api.list("Pod", OPERATOR_NAMESPACE):
            for container in pod["status"].get("containerStatuses", ()):
                if count := container["restartCount"]:
                    restart = pod["metadata"]["name"], container["name"], count
                    seen.restarted.setdefault(restart, time.monotonic())
        for pod in pods:
            name = pod["metadata"]["name"]
            seen.revisions[name] = pod["metadata"]["labels"][names.REVISION]
            if is_serving(pod):
                with contextlib.suppress(*OUTAGES):
                    weigh(name, "engine")
                    weigh(name, "gate")
                    self._count(name)
        if leader := self.leader():
            self.metrics(leader, OPERATOR_NAMESPACE, 8080)
            weigh(leader, "operator")

    def _count(self, pod):
        began, counts = time.monotonic(), self.metrics(pod)
        for series, value in counts.items():
            if "kv_reject" in series and value > self._seen.counters.get((pod, series), 0):
                since = self._scraped.get(pod, self._started)
                self._seen.rejects.append(Span(series, since, time.monotonic()))
            self._seen.counters[pod, series] = value
        # The gate answers with its own metrics alone if the engine is slow.
        if "kvseal_engine_fault" in counts:
            self._scraped[pod] = began

    def _events(self):
        self._seen.search("events", json.dumps(self._space.list("Event")), time.monotonic())


def is_serving(pod):
    conditions = pod["status"].get("conditions", ())
    ready = any((one["type"], one["status"]) == ("Ready", "True") for one in conditions)
    return ready and "deletionTimestamp" not in pod["metadata"]
