"""The facts for the operator's pure `decide()`, under a passed-in clock.

A test sets each fact itself. Where pods must come and go and Jobs end, use `simulated`.
"""

from datetime import UTC, datetime, timedelta

from kvseal import Keyring
from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.manifests.common import Installation
from kvseal_operator.plan.decide import decide
from kvseal_operator.plan.keys import stored_ring
from kvseal_operator.plan.observed import EngineReport, Observed, PodReport
from tests.operator.space import ENGINE, KEYS, encoded, manifest, merged

PINNED = {
    "region": "local",
    "model": {
        "uri": f"hf://a/b@{'c' * 40}",
        "weightsSha256": "a" * 64,
        "tokenizerSha256": "b" * 64,
    },
    "engine": {"image": f"{ENGINE}@sha256:{'1' * 64}"},
    "rollout": {"dryRun": False},
}


def merged_over(base, spec):
    """Merge the sections that `base` has. The others keep their nulls, for `manifest`."""
    return spec | {name: merged(section, spec.get(name, section)) for name, section in base.items()}


class World:
    """Holds what plans write. Its one pod confirms everything, at first; no Job ends."""

    def __init__(self, **spec):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        found = manifest(**merged_over(PINNED, spec))
        found["metadata"] |= self.born("sid")
        self.sid = SecureInferenceDeployment.model_validate(found)
        self.objects = {
            ("Secret", "tenants"): {"metadata": {}, "data": {"acme": encoded(KEYS["acme"])}}
        }
        self.purges, self.records, self.reports = {}, [], {}
        self.says, self.refusal = lambda report: report, None
        running = [{"name": "gate", "state": {"running": {}}, "restartCount": 0}]
        metadata = {"name": "pod", "labels": {"kvseal.io/name": "chat"}, **self.born("pod")}
        self.pods = [{"metadata": metadata, "spec": {}, "status": {"containerStatuses": running}}]
        self.after()

    def stick(self):
        last = self.reports["pod"]
        self.says = lambda _: last

    def born(self, uid):
        return {"uid": uid, "creationTimestamp": self.now.isoformat(), "generation": 1}

    @property
    def observed(self):
        jobs = [job for (kind, _), job in self.objects.items() if kind == "Job"]
        purges = list(self.purges.values())
        return Observed(self.sid, self.objects, [], jobs, self.pods, purges, self.reports)

    @property
    def ring(self):
        return stored_ring(self.observed)

    @property
    def reasons(self):
        return [record.reason for record in self.records]

    def describe(self, **metadata):
        changed = self.sid.metadata.model_copy(update=metadata)
        self.sid = self.sid.model_copy(update={"metadata": changed})

    def purge(self, name="asked", **what):
        spec = {"target": "chat", "reason": "a test", **what}
        self.store({"kind": "CachePurge", "metadata": {"name": name}, "spec": spec})

    def store(self, child):
        key = (child["kind"], child["metadata"]["name"])
        child["metadata"] |= self.born(key[1]) | self.objects.get(key, child)["metadata"]
        if key[0] == "CachePurge":
            self.purges[key[1]] = CachePurge.model_validate(child)
        elif key[0] != "Deployment":
            self.objects[key] = child

    def edit(self, **spec):
        changed = type(self.sid.spec).model_validate(merged(self.sid.spec.dump(), spec))
        self.sid = self.sid.model_copy(update={"spec": changed})

    def after(self, **delay):
        self.now += timedelta(**delay)
        for _ in range(8):
            self.plan = plan = decide(
                self.observed, Installation("kvseal"), self.now, Keyring.generate(), self.refusal
            )
            self.sid = self.sid.model_copy(update={"status": plan.status})
            self.records += plan.records
            for child in plan.children:
                annotations = child["metadata"].get("annotations", {})
                if not (self.refusal and child["kind"] in self.refusal.message):
                    self.store(child)
                child["metadata"]["annotations"] = annotations
            for moved in plan.purge_updates:
                name = moved.purge.metadata.name
                self.purges[name] = moved.purge.model_copy(update={"status": moved.status})
            for gone in plan.deletions:
                self.objects.pop((gone["kind"], gone["metadata"]["name"]), None)
                self.purges.pop(gone["metadata"]["name"], None)
            said = self.says(report_of(self.ring, plan.status.cache.policy))
            self.reports = {"pod": said} if said else {}
        return self


def report_of(ring, policy):
    engine = EngineReport(policy=policy, stale_cached=0, stale_held=0, blocks_purged=0)
    loaded = {"current_key": ring.current.id, "keys": list(ring.keys), "policy": policy}
    return PodReport(**loaded, stale_requests=0, tenants_seen=1, engine=engine)
