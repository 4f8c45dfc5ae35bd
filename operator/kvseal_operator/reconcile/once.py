"""One reconcile of one resource."""

import re
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from pydantic import ValidationError

from kvseal.core.keyring import Keyring
from kvseal_operator.api import names
from kvseal_operator.api.crds import SERVICE_NAME
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.api.schema import problems
from kvseal_operator.api.status import Report, StoppedPod
from kvseal_operator.cluster.api import Api, ApiError, path
from kvseal_operator.cluster.children import Children
from kvseal_operator.cluster.gates import nudge
from kvseal_operator.cluster.observe import observe, parts_of, purges_of
from kvseal_operator.cluster.reporting import hold, publish
from kvseal_operator.cluster.watch import Key
from kvseal_operator.manifests.common import Installation
from kvseal_operator.manifests.mounted import policy_name
from kvseal_operator.plan.decide import conclude, decide
from kvseal_operator.plan.observed import Observed, name_of
from kvseal_operator.plan.plan import Obstacle, Plan, Record
from kvseal_operator.plan.purge import Ended, update
from kvseal_operator.plan.replicas import spent_policies
from kvseal_operator.plan.stopped import as_stopped
from kvseal_operator.reconcile import metrics

# Nothing tells us when a user's Secret, ConfigMap or model changes, so each resource is looked at
# again this often, or less often where there are so many that the API server would feel it.
RESYNC_SECONDS = 30
RESYNCS_A_SECOND = 3
REFUSALS = (400, 403, 422)
# One sync may create a purge a moment before its target.
TARGET_PATIENCE = timedelta(seconds=5)


@dataclass
class Memory:
    """What is kept between reconciles. Losing it costs a round of writes, and perhaps a count."""

    children: Children
    refusal: Obstacle | None = None
    deleting: bool = False
    stopped: list[StoppedPod] = field(default_factory=list)
    """The watch appends to it, from another thread."""


class Reconciler:
    def __init__(self, api: Api, installation: Installation) -> None:
        self._api = api
        self._installation = installation
        self._memories: dict[Key, Memory] = {}

    def saw_pod(self, key: Key, pod: Object) -> None:
        if stopped := as_stopped(pod):
            self._memory(key).stopped.append(stopped)

    def __call__(self, key: Key) -> float | None:
        """Return in how many seconds to look again, or None if the resource is gone."""
        found, now = self._api.get("SecureInferenceDeployment", *key), datetime.now(UTC)
        deleted = not found or "deletionTimestamp" in found["metadata"]
        held = found and names.FINALIZER in found["metadata"].get("finalizers", ())
        if not found or (deleted and not held):
            return self._forget(key, now)
        if not held:
            found = hold(self._api, found, held=True)

        memory = self._memory(key)
        if deleted and not memory.deleting:
            # What was refused while it served says nothing of whether it can be purged.
            memory.deleting, memory.refusal = True, None
        plan = self._decide(found, memory, now)
        # Status first: a revision must be on record before any pod of it can write to the store.
        found = self._publish(plan.sid, plan.status, plan.records, now) or found
        del memory.stopped[: len(plan.observed.stopped)]
        metrics.EACH_RESOURCE.follow(key, plan)
        self._act(plan, memory)
        if plan.release:
            hold(self._api, found, held=False)
        resync = max(RESYNC_SECONDS, len(self._memories) / RESYNCS_A_SECOND)
        return min(resync, (plan.wake - now).total_seconds()) if plan.wake else resync

    def _memory(self, key: Key) -> Memory:
        return self._memories.setdefault(key, Memory(Children(self._api)))

    def _decide(self, found: Object, memory: Memory, now: datetime) -> Plan:
        try:
            sid = SecureInferenceDeployment.model_validate(found)
        except ValidationError as error:
            # Only a CRD from another release lets such a spec in. Touch nothing.
            sid = SecureInferenceDeployment.without_spec(found)
            plan = Plan(Observed(sid), self._installation, now, sid.status)
            plan.stall("InvalidSpec", "; ".join(problems(error)))
            plan.release = bool(sid.metadata.deletion_timestamp)
            return conclude(plan)
        observed = replace(observe(self._api, sid), stopped=memory.stopped[:])
        return decide(observed, self._installation, now, Keyring.generate(), memory.refusal)

    def _act(self, plan: Plan, memory: Memory) -> None:
        # The policy and the nudges go first and last whatever else fails: they are the kill switch.
        refusal, failure, policy = None, None, policy_name(plan.sid.metadata.name)
        for child in sorted(plan.children, key=lambda child: name_of(child) != policy):
            try:
                memory.children.ensure(child, plan.observed)
            except ApiError as error:
                if error.status not in REFUSALS:
                    failure = error
                    break
                refusal = Obstacle("ChildRefused", str(error), stalled=True)
        nudge(self._api, plan.sid.metadata.namespace, plan.nudges, datetime.now(UTC))
        if failure:
            raise failure
        memory.children.forget_all_but(plan.children)
        if refusal != memory.refusal:
            memory.refusal = refusal
            plan.wake_at(plan.now)
        # A purge's result must be on record before the Job that holds it is deleted.
        for moved in plan.purge_updates:
            self._publish(moved.purge, moved.status, moved.records, plan.now)
        for child in plan.deletions:
            memory.children.delete(child)
        for patch in plan.pod_patches:
            pod = path("Pod", plan.sid.metadata.namespace, name_of(patch))
            self._api.unless_gone("PATCH", pod, patch)

    def _publish(
        self,
        resource: SecureInferenceDeployment | CachePurge,
        status: Report,
        records: list[Record],
        now: datetime,
    ) -> Object | None:
        written = publish(self._api, resource, status, records, now)
        name = resource.spec.target if isinstance(resource, CachePurge) else resource.metadata.name
        for record in records:
            metrics.count_event((resource.metadata.namespace, name), record.reason, now)
        return written

    def _forget(self, key: Key, now: datetime) -> float | None:
        self._memories.pop(key, None)
        metrics.EACH_RESOURCE.forget(key)
        # A purge may name a target that no resource could have, and that no selector can hold.
        if re.fullmatch(SERVICE_NAME, key[1]):
            policies, pods = (parts_of(self._api, *key, kind) for kind in ("NetworkPolicy", "Pod"))
            for policy in spent_policies(policies, pods):
                Children(self._api).delete(policy)
        ending, wait = Ended("Unverified", f"there is no SecureInferenceDeployment {key[1]}"), None
        for purge in purges_of(self._api, *key):
            if purge.status.outcome:
                continue
            if now < (purge.metadata.creation_timestamp or now) + TARGET_PATIENCE:
                wait = 1.0
            else:
                moved = update(purge, purge.status, ending, now)
                self._publish(purge, moved.status, moved.records, now)
        return wait
