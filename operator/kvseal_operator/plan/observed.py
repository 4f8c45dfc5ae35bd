"""Everything that one reconcile knows, and ways to read Kubernetes's objects."""

import base64
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from pydantic import Field, model_validator

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.api.status import Report, StoppedPod
from kvseal_operator.manifests import replica

Name = tuple[str, str]  # kind, name


class WorkerReport(Report):
    """What a further pod of a replica has mounted."""

    name: str
    policy: str
    current_key: str
    keys: list[str]
    changed_files: list[str] = Field(default_factory=list)


class EngineReport(Report):
    policy: str
    stale_cached: int
    stale_held: int
    stale_held_by_tenant: dict[str, int] = Field(default_factory=dict)
    blocks_purged: int
    blocks_purged_by_tenant: dict[str, int] | None = None
    workers: list[WorkerReport] = Field(default_factory=list)
    changed_files: list[str] = Field(default_factory=list)


class StoreReport(Report):
    answered: bool
    """Whether the store has ever answered this pod."""
    error: str | None = None
    """Why the last attempt failed, if it did."""
    unused: str | None = None
    """Why the model can have no hit from it, if it can have none."""


class UsageReport(Report):
    """Of all tenants, since the pod started."""

    prompt_tokens: int
    cached_tokens: int


class PodReport(Report):
    """What a pod's gate says of itself and its engine. It names tenants by their labels."""

    current_key: str
    keys: list[str]
    policy: str
    adapters: str | None = None
    """A digest of the file that says who may use each adapter."""
    stale_requests: int
    stale_requests_by_tenant: dict[str, int] = Field(default_factory=dict)
    tenants_seen: int
    policy_tenants_seen: list[str] = Field(default_factory=list)
    engine: EngineReport | None = None
    store: StoreReport | None = None
    usage: UsageReport | None = None
    fault: str | None = None
    """Why the engine has taken itself out of service."""

    @property
    def workers(self) -> list[WorkerReport]:
        return self.engine.workers if self.engine else []

    @model_validator(mode="after")
    def _speak_for_the_replica(self) -> Self:
        """A replica has a policy or a key only once all its pods do."""
        for worker in self.workers:
            self.__dict__.update(
                policy=self.policy if worker.policy == self.policy else "",
                current_key=self.current_key if worker.current_key == self.current_key else "",
                keys=[key for key in self.keys if key in worker.keys],
            )
        return self


@dataclass(frozen=True)
class Observed:
    sid: SecureInferenceDeployment
    named: dict[Name, Object] = field(default_factory=dict, repr=False)
    """Whatever bears the name of a child, whoever owns it, and what the spec refers to."""
    replica_sets: list[Object] | None = field(default_factory=list)
    """None if they were not looked at, because nothing was waiting for pods to go."""
    jobs: list[Object] = field(default_factory=list)
    pods: list[Object] = field(default_factory=list)
    purges: list[CachePurge] = field(default_factory=list)
    reports: dict[str, PodReport] = field(default_factory=dict)
    """By pod name. A pod that did not answer has none."""
    regions: dict[str, str] = field(default_factory=dict)
    """By node name, for the nodes that run a Job."""
    stopped: list[StoppedPod] = field(default_factory=list)
    """Since the last reconcile. Such a pod is soon gone, so only a watch is sure to see it."""

    def ours(self, kind: str, name: str) -> Object | None:
        found = self.named.get((kind, name))
        return found if found and self.sid.metadata.uid in owners(found) else None

    def children(self, kind: str) -> list[Object]:
        return [child for key in self.named if key[0] == kind and (child := self.ours(*key))]

    def secret_entry(self, name: str, key: str) -> bytes | None:
        value = self.named.get(("Secret", name), {}).get("data", {}).get(key)
        return base64.b64decode(value) if value else None

    @property
    def serving_pods(self) -> list[Object]:
        return [pod for pod in self.pods if is_serving(pod)]

    @property
    def running_pods(self) -> list[Object]:
        return [pod for pod in self.pods if is_running(pod)]

    @property
    def leaders(self) -> list[Object]:
        """Of replicas of several pods, even if they have ended."""
        return [pod for pod in self.pods if is_leader(pod)]

    @property
    def workers(self) -> list[Object]:
        return [pod for _, pod in live_workers(self.pods)]

    def workers_of(self, leader: Object) -> list[Object]:
        name = replica.name_for(name_of(leader))
        return [pod for pod in self.pods if label(pod, names.WORKER_OF) == name]


def name_of(thing: Object) -> str:
    return str(thing["metadata"]["name"])


def owners(thing: Object) -> set[str]:
    return {owner["uid"] for owner in thing["metadata"].get("ownerReferences", ())}


def created(thing: Object) -> datetime:
    return datetime.fromisoformat(thing["metadata"]["creationTimestamp"])


def label(thing: Object, key: str) -> str | None:
    value: str | None = thing["metadata"].get("labels", {}).get(key)
    return value


def is_serving(pod: Object) -> bool:
    """Whether it is a serving pod that has not ended. One that is draining counts."""
    return bool(label(pod, names.NAME)) and not has_ended(pod)


def live_workers(pods: list[Object]) -> list[tuple[str, Object]]:
    """Those that have not ended, even if their leader has. Each follows its replica's name."""
    named = ((label(pod, names.WORKER_OF), pod) for pod in pods if not has_ended(pod))
    return [(name, pod) for name, pod in named if name]


def orphans(pods: list[Object]) -> list[Object]:
    """The workers that have outlived their leader. Nobody can say what they still hold."""
    leaders = {replica.name_for(name_of(pod)): pod for pod in pods if is_serving(pod)}

    def is_orphan(worker: Object, name: str) -> bool:
        return name not in leaders or (is_ready(worker) and not is_running(leaders[name]))

    return [pod for name, pod in live_workers(pods) if is_orphan(pod, name)]


def is_leader(pod: Object) -> bool:
    return bool(label(pod, names.NAME)) and replica.count_of(pod) > 1


def has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def is_running(pod: Object) -> bool:
    """Whether it is a serving pod with a process that has read its mounts."""
    states = [c["state"] for c in pod.get("status", {}).get("containerStatuses", ())]
    return is_serving(pod) and any("running" in state for state in states)


def containers(pod: Object) -> dict[str, Object]:
    status = pod.get("status", {})
    found = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return {container["name"]: container for container in found}


def condition(thing: Object, kind: str) -> Object:
    return next((c for c in thing.get("status", {}).get("conditions", ()) if c["type"] == kind), {})


def is_ready(pod: Object) -> bool:
    return condition(pod, "Ready").get("status") == "True"
