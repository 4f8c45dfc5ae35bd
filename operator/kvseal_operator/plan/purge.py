"""One purge: raise the generation, wait for older work to drain, delete, and rescan."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from kvseal.core.boundary import tenant_label
from kvseal.core.keyring import Keyring
from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import CachePurge, Drain, PurgeStatus
from kvseal_operator.api.schema import span
from kvseal_operator.api.status import Outcome, Retired, Revision, StoppedPod, StoreRef
from kvseal_operator.manifests.jobs import PURGER, purge_job
from kvseal_operator.manifests.replica import count_of
from kvseal_operator.plan.conditions import conditions
from kvseal_operator.plan.confirmation import POLL, has_drained
from kvseal_operator.plan.generations import generation_of, next_generation, raise_generation
from kvseal_operator.plan.jobs import Failed, Reported, run_job
from kvseal_operator.plan.keys import PATIENCE
from kvseal_operator.plan.observed import label as label_of
from kvseal_operator.plan.observed import name_of, orphans
from kvseal_operator.plan.plan import Obstacle, Plan, PurgeUpdate, Record
from kvseal_operator.plan.references import store_now
from kvseal_operator.plan.rollout import may_run
from kvseal_operator.plan.tenants import known_tenants

ATTEMPT = timedelta(minutes=15)
RETRY = timedelta(seconds=10)
GIVE_UP = timedelta(hours=1)
AUDITED = {"outcome", "generation", "entries_deleted", "blocks_zeroed", "pods_confirmed"}
LEFT = "the sealed entries stay until they expire"


@dataclass(frozen=True)
class Ended:
    outcome: Outcome
    message: str


def audited(purge: CachePurge, status: PurgeStatus, label: str | None) -> Object:
    """What the audit log keeps of a purge that has ended."""
    facts = purge.spec.dump() | status.model_dump(by_alias=True, include=AUDITED, exclude_none=True)
    return facts | {"tenant": label or "unlabelled"} if purge.spec.tenant else facts


def update(
    purge: CachePurge,
    status: PurgeStatus,
    state: Ended | Obstacle,
    now: datetime,
    label: str | None = None,
    *,
    known: bool = False,
) -> PurgeUpdate:
    """`known` says that the purge's tenant is one that the resource has."""
    generation, records = purge.metadata.generation, []
    ready = False
    if isinstance(state, Ended):
        # A name that a person typed, and that matches nothing, may be misspelt.
        ours = purge.metadata.labels.get(names.MANAGED_BY) == "kvseal"
        typed = not (ours or known or purge.spec.all)
        ready = state.outcome == "Verified" or (state.outcome == "NothingMatched" and not typed)
        status = status.but(outcome=state.outcome, completed_at=now.replace(microsecond=0))
        facts = audited(purge, status, label)
        records = [
            Record(f"Purge{state.outcome}", state.message, facts, "Normal" if ready else "Warning")
        ]
        state = Obstacle(state.outcome, state.message, stalled=not ready)
    now_hold = conditions(status.conditions, generation, now, state, ready=ready)
    status = status.but(observed_generation=generation, conditions=now_hold, message=state.message)
    return PurgeUpdate(purge, status, records)


class Purging:
    """Takes one CachePurge as far as the facts allow."""

    def __init__(self, plan: Plan, purge: CachePurge, ring: Keyring | None) -> None:
        self._plan = plan
        self._purge = purge
        self._ring = ring
        self._status = purge.status
        tenant = purge.spec.tenant
        # A key or a request proves a name. One in `spec.tenants` may be as misspelt.
        self._known = tenant in known_tenants(plan.status)
        self._label = tenant_label(ring, tenant) if ring and tenant else None

    def advance(self) -> PurgeUpdate:
        state = self._wait_for_pods() or self._delete()
        return update(
            self._purge, self._status, state, self._plan.now, self._label, known=self._known
        )

    def _wait_for_pods(self) -> Ended | Obstacle | None:
        plan, revision = self._plan, self._purge.spec.revision
        live = [found.id for found in plan.live_revisions]
        if self._purge.spec.tenant and not self._label:
            return Obstacle("Waiting", "there is no keyring yet, to find the tenant's label with")
        if self._status.drain and self._status.drain.ended:
            return None
        if plan.sid.metadata.deletion_timestamp or (revision and revision not in live):
            if may_run(plan.observed, revision):
                return Obstacle("Draining", "waiting for the last pod to go")
            self._count_stopped_pods()
            return None
        if not self._status.drain:
            return self._start()
        return self._drain(self._status.drain)

    def _count_stopped_pods(self) -> None:
        counts = [pod.blocks_zeroed for pod in self._stopped() if pod.blocks_zeroed is not None]
        if counts:
            self._status = self._status.but(blocks_zeroed=sum(counts), pods_confirmed=len(counts))

    def _stopped(self) -> list[StoppedPod]:
        """A pod counts its blocks in all, so one tenant's purge cannot claim them."""
        spec, stopped = self._purge.spec, self._plan.status.stopped_pods
        return [pod for pod in stopped if spec.all or pod.revision == spec.revision]

    def _start(self) -> Obstacle:
        plan, ring = self._plan, self._ring
        plan.wake_at(plan.now + POLL)
        # A pod that still had a revoked keyring would write under the new generation with it.
        reports = plan.observed.reports
        revoked = not ring or any(
            report.current_key not in ring.keys for report in reports.values()
        )
        if revoked and plan.now < (self._purge.metadata.creation_timestamp or plan.now) + PATIENCE:
            return Obstacle("Waiting", "waiting for the pods to have the new keyring")
        # It is raised only once it is on record here, so that a retry does not raise another.
        self._status = self._status.but(
            generation=next_generation(plan),
            drain=Drain(started_at=plan.now, zeroed_before=self._zeroed()),
        )
        return Obstacle("Draining", "raising the generation")

    def _drain(self, drain: Drain) -> Obstacle:
        plan, ring, tenant = self._plan, self._ring, self._purge.spec.tenant
        plan.wake_at(plan.now + POLL)
        wanted = self._status.generation or 0
        if generation_of(plan.status, tenant) < wanted:
            raise_generation(plan, tenant, to=wanted)
        # By the stored status: what this or another purge has just raised is in no policy yet.
        if generation_of(plan.sid.status, tenant) < wanted:
            return Obstacle("Draining", "raising the generation")
        pods = self._pods()
        behind = [
            name_of(pod) for pod in pods if not (ring and has_drained(plan, pod, ring, self._label))
        ]
        behind += map(name_of, self._of_its_revision(orphans(plan.observed.pods)))
        if (
            behind
            and plan.now < drain.started_at + span(plan.sid.spec.rollout.drain_timeout) + PATIENCE
        ):
            return Obstacle(
                "Draining", f"waiting for {', '.join(behind[:10])} to finish older work"
            )
        before = drain.zeroed_before
        # A count that has fallen was started again from nothing.
        zeroed = [
            count - before[pod] if count >= before[pod] else count
            for pod, count in self._zeroed().items()
            if pod in before
        ]
        self._status = self._status.but(
            drain=drain.but(ended=True, unconfirmed_pods=behind, zeroed_before={}),
            blocks_zeroed=sum(zeroed),
            pods_confirmed=sum(count_of(pod) for pod in pods if name_of(pod) not in behind),
        )
        plan.wake_at(plan.now)
        return Obstacle("Deleting", "the pods have drained")

    def _pods(self) -> list[Object]:
        """Those that may hold its target's state."""
        return self._of_its_revision(self._plan.observed.running_pods)

    def _of_its_revision(self, pods: list[Object]) -> list[Object]:
        revision = self._purge.spec.revision
        return [p for p in pods if not revision or label_of(p, names.REVISION) in (revision, None)]

    def _zeroed(self) -> dict[str, int]:
        """How many of its target's blocks each pod's engine has purged since it started."""
        counts = {}
        for pod in map(name_of, self._pods()):
            if not ((report := self._plan.observed.reports.get(pod)) and report.engine):
                continue
            apart = report.engine.blocks_purged_by_tenant
            if self._label and apart is not None:
                counts[pod] = apart.get(self._label, 0)
            else:
                counts[pod] = report.engine.blocks_purged
            # Each pod of a replica has its own part of a block, and has confirmed zeroing it.
            counts[pod] *= 1 + len(report.workers)
        return counts

    def _delete(self) -> Ended | Obstacle:
        states = [self._delete_from(store) for store in self._stores()]
        if waits := [state for state in states if isinstance(state, Obstacle)]:
            return max(waits, key=lambda wait: wait.reason == "Retrying")
        deleted = sum(state for state in states if isinstance(state, int))
        self._status = self._status.but(entries_deleted=deleted)
        return next((state for state in states if isinstance(state, Ended)), self._verdict())

    def _stores(self) -> list[StoreRef]:
        """During a move or a canary, a tenant's state may lie in more than one."""
        known: list[Revision | Retired] = [*self._plan.live_revisions, *self._plan.status.retired]
        chosen = [found for found in known if found.id == self._purge.spec.revision] or known
        return list(dict.fromkeys(found.store for found in chosen if found.store))

    def _delete_from(self, store: StoreRef) -> int | Ended | Obstacle:
        plan, secret = self._plan, store.secret_name
        if store_now(plan.observed, store.url, secret) == store:
            return self._run_job(store)
        if plan.now < self._deadline() and not plan.observed.secret_entry(secret or "", "url"):
            plan.wake_at(plan.now + RETRY)
            return Obstacle("Retrying", f"the Secret {secret} is missing")
        return Ended("Unverified", f"the Secret {secret} no longer names this store; {LEFT}")

    def _run_job(self, store: StoreRef) -> int | Ended | Obstacle:
        plan = self._plan
        job = purge_job(plan.sid, self._purge, store, self._label, plan.installation)
        state = run_job(plan, job, limit=ATTEMPT, retry=RETRY)
        if isinstance(state, Reported):
            deleted = state.reports[PURGER].get("deleted")
            malformed = Ended("Unverified", "the purge Job's report is malformed")
            return deleted if type(deleted) is int else malformed
        if plan.refusal and name_of(job) not in map(name_of, plan.observed.jobs):
            state = Failed(plan.refusal.message, plan.now)
        if isinstance(state, Failed) and plan.now >= self._deadline():
            return Ended("Unverified", f"gave up: {state.cause}; {LEFT}")
        if isinstance(state, Failed):
            return Obstacle("Retrying", f"will try again: {state.cause}")
        if self._status.failing:
            return Obstacle("Retrying", self._status.message or "")
        return Obstacle("Deleting", f"Job {name_of(job)} is deleting entries. {state.note}".strip())

    def _deadline(self) -> datetime:
        return (self._purge.metadata.creation_timestamp or self._plan.now) + GIVE_UP

    def _verdict(self) -> Ended:
        status = self._status
        done = f"deleted {status.entries_deleted} entries and zeroed {status.blocks_zeroed} blocks"
        if status.drain and (pods := status.drain.unconfirmed_pods):
            return Ended(
                "Unverified", f"{done}, but {', '.join(pods[:10])} did not confirm; delete that pod"
            )
        silent = ", ".join([pod.name for pod in self._stopped() if pod.blocks_zeroed is None][:10])
        note = silent and f"; {silent} stopped without confirming that its freed memory was zeroed"
        if status.entries_deleted or status.blocks_zeroed:
            return Ended("Verified", f"{done}; nothing older is left{note}")
        unknown = self._purge.spec.tenant and not self._known
        advice = ", and no such tenant is known; check the name's spelling" if unknown else ""
        return Ended("NothingMatched", f"nothing was cached that matches{advice}{note}")
