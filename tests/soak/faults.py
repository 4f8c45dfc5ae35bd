"""The faults. Each returns once it has been felt and the system is back, or else raises."""

import contextlib
import math
import os
import signal
import time

from devcluster.client import OPERATOR_NAMESPACE
from kvseal.core.boundary import tenant_label
from kvseal_operator.api import names
from kvseal_operator.cluster.api import ApiError, path
from kvseal_operator.plan.keys import REPLACED
from tests.soak import processes
from tests.soak.evidence import REPLICAS, SLACK, TTL, Purge, Span
from tests.soak.outages import insist, patiently
from tests.soak.store import DOWN_AFTER_SECONDS, MAX_BYTES
from tests.soak.watching import is_serving


class Faults:
    """Each takes a source of chance that is its own."""

    def __init__(self, space, store, watcher, seen):
        self._space, self._store, self._watcher, self._seen = space, store, watcher, seen

    # Keys and purges

    def rotate_keys(self, chance):
        before = self._status()["keyId"]
        self._request(names.ROTATE, chance)
        patiently(lambda: self._space.status["keyId"] != before)

    def replace_keys(self, chance):
        def owed():
            purges = self._space.list("CachePurge")
            return {one["metadata"]["name"] for one in purges if one["spec"]["reason"] == REPLACED}

        earlier, began = insist(owed), time.monotonic()
        self._request(names.EMERGENCY, chance)
        (name,) = patiently(lambda: owed() - earlier)
        self._seen.purges.append(self._ended(name, began, "kv:"))

    def purge_tenant(self, chance):
        tenant = chance.choice(self._seen.tenants).name
        label = tenant_label(patiently(self._space.ring), tenant)
        self._purge(chance, f"kv:.*:{label}:", tenant=tenant)

    def purge_all(self, chance):
        self._purge(chance, "kv:", all=True)

    # Pods and the control plane

    def swap_model(self, chance):
        old, began = self._status()["revision"]["id"], time.monotonic()
        seed = chance.getrandbits(32)
        (folder := self._space.models / str(seed)).mkdir()
        self._seen.setup.write_model(folder, seed)
        insist(lambda: self._space.edit(model={"uri": f"pvc://models/{seed}"}))
        name = names.child_name("chat", old)
        self._seen.revision_purges.append(self._ended(name, began, f"kv:[^:]+:{old}:"))
        self.serving()

    def kill_pod(self, chance):
        def is_unrouted():
            slices = f"/apis/discovery.k8s.io/v1/namespaces/{self._space.name}/endpointslices"
            return name not in self._space.api.text(slices)

        name, began = chance.choice(self.serving()), time.monotonic()
        self._kill(self._space.name, name)
        patiently(is_unrouted)
        # The node hears of it a little later than we do.
        self._seen.killed.append(Span(name, began, time.monotonic() + 2))
        self.serving()

    def scale_up_and_down(self, _chance):
        """Conversations move to the new replica, and back while it drains."""

        def is_home_to_some():
            counts = self._watcher.metrics(new)
            return counts.get('kvseal_gate_placements_total{place="home"}', 0) >= 20

        old = self.serving()
        insist(lambda: self._space.edit(replicas=REPLICAS + 1))
        (new,) = set(self.serving(REPLICAS + 1)).difference(old)
        patiently(is_home_to_some)
        insist(lambda: self._space.edit(replicas=REPLICAS))
        self.serving()

    def kill_api_server(self, _chance):
        os.kill(processes.api_server(self._space.cluster), signal.SIGKILL)
        time.sleep(1)
        patiently(lambda: self._space.api.text("/readyz"))

    def kill_operator(self, _chance):
        leader = patiently(self._watcher.leader)
        self._kill(OPERATOR_NAMESPACE, leader)
        patiently(lambda: self._watcher.leader() not in (leader, ""))

    # The store

    def stall_store(self, chance):
        with self._store.frozen():
            time.sleep(chance.uniform(2.5, DOWN_AFTER_SECONDS - 2))

    def fail_store_over(self, _chance):
        patiently(self._store.can_fail_over)
        with self._store.frozen() as old:
            patiently(lambda: self._store.primary_name != old)
        # The old one wakes up as a primary still, until Sentinel tells it otherwise.
        patiently(self._store.can_fail_over)
        writes = self._seen.total("kv_write_total")
        patiently(lambda: self._seen.total("kv_write_total") > writes)

    def fill_store(self, chance):
        def has_refused_writes():
            redis = self._store.primary
            if not redis.exists("ballast"):
                redis.config_resetstat()
                redis.config_set("maxmemory-policy", policy)
                redis.setrange("ballast", MAX_BYTES, b"x")
            return redis.info("errorstats").get("errorstat_OOM", {"count": 0})["count"] >= 30

        policy = chance.choice(["noeviction", "volatile-ttl"])
        patiently(has_refused_writes)
        insist(lambda: self._store.primary.delete("ballast"))

    def corrupt_store(self, chance):
        """Only some tenants' entries, so that a reject of any other's stands out."""
        victims, rejects = chance.sample(self._seen.tenants, 8), len(self._seen.rejects)
        damage = chance.choice([_flipped, _cut_short, _misplaced])

        def strike():
            redis, ring = self._store.primary, self._space.ring()
            other = redis.get(redis.randomkey() or "")
            for tenant in victims:
                for key in redis.keys(f"kv:*:{tenant_label(ring, tenant.name)}:*"):
                    if key.decode() not in self._seen.corrupted and (value := redis.get(key)):
                        self._seen.corrupted[key.decode()] = time.monotonic()
                        redis.set(key, damage(value, other or b""), xx=True, keepttl=True)
            return len(self._seen.rejects) > rejects

        patiently(strike)

    # With no traffic

    def pause(self):
        """Everything cached must expire, with no request to prompt it."""

        def left():
            found = self._store.primary.keys("kv:*")
            for pod in pods:
                counts = self._watcher.metrics(pod)
                for state in ("owned", "pinned", "dirty"):
                    if (count := counts.get(f'kvseal_blocks{{state="{state}"}}')) != 0:
                        found.append(f"{count} {state} blocks in {pod}")
            return found

        deadline, pods = time.monotonic() + TTL + SLACK, self.serving()
        while time.monotonic() < deadline and insist(left):
            time.sleep(1)
        if found := insist(left):
            self._seen.leftovers.append((deadline, f"left after a pause: {found}"))

    def serving(self, count=REPLICAS):
        """Wait until the resource is ready with so many pods, and return them, the older first."""

        def check():
            pods = sorted(self._space.pods(), key=lambda pod: pod["metadata"]["creationTimestamp"])
            conditions = self._space.status.get("conditions", ())
            assert [c["type"] for c in conditions if c["status"] == "True"] == ["Ready"], conditions
            assert list(map(is_serving, pods)) == [True] * count
            return [pod["metadata"]["name"] for pod in pods]

        return patiently(check)

    def _kill(self, namespace, pod):
        """With no grace, the node sends SIGKILL."""
        url, at_once = path("Pod", namespace, pod), {"gracePeriodSeconds": 0}
        insist(lambda: self._space.api.unless_gone("DELETE", url, at_once))

    def _status(self):
        return patiently(lambda: self._space.status)

    def _request(self, annotation, chance):
        value = chance.randbytes(4).hex()
        insist(lambda: self._space.annotate(annotation, value))

    def _purge(self, chance, keys, **what):
        def create():
            with contextlib.suppress(ApiError):
                self._space.purge(name, **what)
            return self._space.get("CachePurge", name)

        name, began = f"soak-{chance.randbytes(4).hex()}", time.monotonic()
        patiently(create)
        self._seen.purges.append(self._ended(name, began, keys, what.get("tenant")))
        with contextlib.suppress(ApiError):
            self._space.delete("CachePurge", name)

    def _ended(self, name, began, keys, tenant=None):
        def outcome():
            status = (self._space.get("CachePurge", name) or {}).get("status", {})
            assert "outcome" in status, status
            return status

        status = patiently(outcome)
        assert status["outcome"] in ("Verified", "NothingMatched"), status["message"]
        return Purge(tenant, began, time.monotonic(), keys, status.get("generation") or math.inf)


def _flipped(value, _other):
    return value[:-1] + bytes([value[-1] ^ 1])


def _cut_short(value, _other):
    return value[: len(value) // 2]


def _misplaced(_value, other):
    return other
