"""Seeing to it that running pods follow the keyring and the policy, and saying which do not."""

from datetime import datetime, timedelta

from kvseal.core.keyring import Keyring
from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.plan.adapters import has_adapters
from kvseal_operator.plan.keys import PATIENCE
from kvseal_operator.plan.observed import PodReport, containers, created, name_of, orphans
from kvseal_operator.plan.plan import Plan

POLL = timedelta(seconds=0.5)
NUDGE_EVERY = timedelta(seconds=2)
# For a pod that has had its chance.
SLOW = timedelta(seconds=30)


def confirm(plan: Plan, ring: Keyring) -> None:
    cache = plan.status.cache
    changed = cache.changed_at or plan.now
    unconfirmed = []
    for pod in plan.observed.running_pods:
        report = plan.observed.reports.get(name_of(pod))
        follows = report and report.policy == cache.policy and has_adapters(plan, pod, report)
        if report and not (follows and _has_keys(report, ring)):
            _nudge(
                plan,
                pod,
                max(changed, plan.status.key_rotated_at or changed),
                staging=bool(ring.next),
            )
        elif not report and (ring.next or not cache.confirmed) and created(pod) < changed:
            _nudge(plan, pod, changed, staging=bool(ring.next))
        if report and not follows:
            unconfirmed.append(name_of(pod))
            unconfirmed += [one.name for one in report.workers if one.policy != cache.policy]
        elif not cache.confirmed and not has_policy(pod, report, cache.policy):
            # A pod that was made after the change mounted it, whether or not it answers yet.
            unconfirmed += [name_of(pod)] if report or created(pod) <= changed else []
    if not cache.confirmed:
        unconfirmed += map(name_of, orphans(plan.observed.pods))
    if ring.next:
        plan.wake_at(plan.now + POLL)

    plan.report(cache=cache.but(confirmed=not unconfirmed, unconfirmed_pods=unconfirmed))
    if unconfirmed:
        overdue = plan.now >= changed + PATIENCE
        late = overdue and not _are_draining(plan, unconfirmed)
        message = f"waiting for {', '.join(unconfirmed[:10])} to confirm the policy"
        (plan.stall if late else plan.wait)("PolicyUnconfirmed", message)
        plan.wake_at(plan.now + (SLOW if overdue else POLL))
    elif not cache.confirmed and not cache.enabled:
        plan.record(
            "CacheOffConfirmed", "every running pod has stopped caching and zeroed its blocks"
        )


def has_policy(pod: Object, report: PodReport | None, policy: str | None) -> bool:
    """Whether a pod is under this policy, and has zeroed what the policy no longer lets it keep."""
    if not report or report.policy != policy:
        return False
    if not report.engine:
        # An engine that is still loading holds nothing. One that has served and gone quiet may.
        return not report.tenants_seen and not containers(pod)["gate"]["restartCount"]
    return report.engine.policy == policy and not report.engine.stale_cached


def has_drained(plan: Plan, pod: Object, ring: Keyring, tenant_label: str | None) -> bool:
    """Whether a pod has nothing older of one tenant's, or of anyone's, cached or in flight."""
    report = plan.observed.reports.get(name_of(pod))
    if not (report and has_policy(pod, report, plan.status.cache.policy)):
        return False
    counts = [(report.stale_requests, report.stale_requests_by_tenant)]
    if engine := report.engine:
        counts.append((engine.stale_held, engine.stale_held_by_tenant))
    in_flight = any(_may_be_its(*count, tenant_label) for count in counts)
    return report.current_key in ring.keys and not in_flight


def _may_be_its(total: int, by_tenant: dict[str, int], tenant_label: str | None) -> bool:
    """Work that no label accounts for, as under a replaced keyring, may be any tenant's."""
    if tenant_label is None:
        return total > 0
    return bool(by_tenant.get(tenant_label)) or total > sum(by_tenant.values())


def _are_draining(plan: Plan, pods: list[str]) -> bool:
    """A kubelet brings such a pod no change, but it ends by itself within its grace period."""
    ends = [
        pod["metadata"].get("deletionTimestamp")
        for pod in (*plan.observed.running_pods, *plan.observed.workers)
        if name_of(pod) in pods
    ]
    return all(end and plan.now < datetime.fromisoformat(end) for end in ends)


def _has_keys(report: PodReport, ring: Keyring) -> bool:
    return (report.current_key, set(report.keys)) == (ring.current.id, set(ring.keys))


def _nudge(plan: Plan, pod: Object, changed: datetime, *, staging: bool) -> None:
    """A kubelet refreshes a pod's mounts at once when one of the pod's annotations changes."""
    pace = NUDGE_EVERY if staging or plan.now < changed + PATIENCE else SLOW
    try:
        last = datetime.fromisoformat(pod["metadata"].get("annotations", {})[names.NUDGED])
        due = last < changed or plan.now >= last + pace
    except (KeyError, ValueError, TypeError):
        due = True
    if due:
        plan.nudges.append(name_of(pod))
    plan.wake_at(plan.now + (POLL if pace == NUDGE_EVERY else SLOW))
