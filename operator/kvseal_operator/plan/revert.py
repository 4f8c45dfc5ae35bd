"""Going back to pods that never stopped. They keep their revision, and so their caches."""

from kvseal_operator.api.status import Snapshot
from kvseal_operator.plan.draft import draft_revision, has_template, is_same
from kvseal_operator.plan.measure import still_holds
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.rollout import staying_pods

# Each holds a pod template, and a resource's size is limited.
MOST_PREVIOUS = 4


def remember(plan: Plan, replaced: Snapshot) -> None:
    """While a canary is held, only the stable pods can be gone back to."""
    previous = [] if plan.status.stable else [*plan.status.previous, replaced][:MOST_PREVIOUS]
    plan.report(previous=previous)


def forget_departed(plan: Plan) -> None:
    """Once its last pod is told to stop, a revision is due its purge, and never runs again."""
    previous = plan.status.previous
    plan.report(previous=[one for one in previous if staying_pods(plan.observed, one.revision.id)])


def follow_revert(plan: Plan) -> None:
    status, present = plan.status, plan.status.revision
    if not (present and (earlier := _asked_for(plan))):
        return
    revision = earlier.revision
    reason = "CanaryAbandoned" if status.stable else "RolloutReverted"
    plan.record(reason, f"back to revision {revision.id}", revision=present.id)
    plan.report(
        revision=revision,
        pod_template=earlier.pod_template,
        stable=None,
        previous=[one for one in status.previous if one != earlier],
        retired=[one for one in status.retired if one.id != revision.id],
    )
    if present.id != revision.id:
        plan.retire(present)


def _asked_for(plan: Plan) -> Snapshot | None:
    """An earlier revision that the spec describes, or an earlier template of the present one."""
    spec, status = plan.sid.spec, plan.status
    fitting = [
        one
        for one in ([status.stable] if status.stable else status.previous)
        if still_holds(plan, one.revision)
        and is_same(draft_revision(plan, one.revision), one.revision)
    ]
    exact = [one for one in fitting if has_template(spec, one)]
    return next(iter(exact or [one for one in fitting if one.revision != status.revision]), None)
