"""The Deployments that a revision needs, and how far they have come."""

from kvseal.engines.launch.draft import NAME as DRAFT
from kvseal.engines.launch.nodes import FOLLOWED, RAISED
from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.status import Revision
from kvseal_operator.manifests import replica, serving
from kvseal_operator.manifests.admin_token import redacted
from kvseal_operator.manifests.models import Part, measured_parts
from kvseal_operator.plan.observed import Observed, condition, containers, is_ready, label, name_of
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.references import claim_advice
from kvseal_operator.plan.replicas import count_workers
from kvseal_operator.plan.trouble import last_words, trouble

NO_ROOM = " If there is no room for an extra pod, set rollout.maxSurge 0 and maxUnavailable 1."


def plan_rollout(plan: Plan) -> None:
    if not ((revision := plan.status.revision) and (template := plan.status.pod_template)):
        return
    sid, stable, replicas = plan.sid, plan.status.stable, plan.sid.spec.replicas
    if stable:
        # With no room for an extra pod, the canary takes another's place.
        others = replicas if _surges(plan) else max(replicas - 1, 0)
        plan.children.append(serving.deployment(sid, stable.pod_template, others))
        newest = serving.deployment(sid, template, min(replicas, 1), canary=True)
    else:
        newest = serving.deployment(sid, template, replicas)
    workers = count_workers(plan.observed, replica.count_of(newest["spec"]["template"]))
    optional = serving.optional_children(sid, plan.installation, workers)
    plan.children += [newest, serving.service(sid), *optional]

    if template != sid.status.pod_template or not _rolled_out(plan.observed, newest):
        _explain(plan, newest, revision.id)
    elif stable:
        promote = f"kubectl kvseal promote {sid.metadata.name}"
        plan.wait(
            "CanaryHeld", f"one pod serves revision {revision.id}; run `{promote}`, or revert"
        )
    else:
        plan.report(previous=[])
    _describe_pods(plan)
    _report_changed_files(plan, revision)


def may_run(observed: Observed, revision: str | None = None) -> bool:
    """Whether a pod of this revision (or of any) exists, or is about to be made."""
    if observed.replica_sets is None:
        return True
    makers = [found for found in observed.replica_sets if found["spec"]["replicas"]]
    makers += [found["spec"]["template"] for found in observed.children("Deployment")]
    things = (*observed.serving_pods, *observed.workers, *makers)
    return any(revision in (None, label(thing, names.REVISION)) for thing in things)


def staying_pods(observed: Observed, revision: str) -> list[Object]:
    """A revision's pods, less those that have been told to stop."""
    return [
        pod
        for pod in observed.serving_pods
        if label(pod, names.REVISION) == revision and "deletionTimestamp" not in pod["metadata"]
    ]


def _surges(plan: Plan) -> bool:
    return plan.sid.spec.rollout.max_surge not in (0, "0%")


def _rolled_out(observed: Observed, wanted: Object) -> bool:
    if not (found := observed.ours("Deployment", name_of(wanted))):
        return False
    status, spec = found.get("status", {}), wanted["spec"]
    counts = [status.get(name, 0) for name in ("replicas", "updatedReplicas", "availableReplicas")]
    return (
        status.get("observedGeneration") == found["metadata"]["generation"]
        and label(found["spec"]["template"], names.REVISION)
        == label(spec["template"], names.REVISION)
        and [found["spec"]["replicas"], *counts] == [spec["replicas"]] * 4
    )


def _explain(plan: Plan, wanted: Object, revision: str) -> None:
    pods = staying_pods(plan.observed, revision)
    ready, replicas = sum(map(is_ready, pods)), wanted["spec"]["replicas"]
    unit = "replicas" if replica.count_of(wanted["spec"]["template"]) > 1 else "pods"
    progress = f"{ready} of {replicas} {unit} of revision {revision} are ready."
    pods = [one for pod in pods for one in _with_workers(plan.observed, pod)]
    if unit == "replicas" and (late := [name_of(pod) for pod in pods if not _has_started(pod)]):
        progress += f" Waiting for {', '.join(late[:10])} to start."
    if any(pod.get("status", {}).get("phase") == "Pending" for pod in pods):
        progress += claim_advice(plan.observed)
    for obstacle in filter(None, (trouble(pod) for pod in pods if not replica.is_held(pod))):
        if obstacle.stalled:
            plan.obstacles.append(obstacle)
        else:
            progress = obstacle.message + (NO_ROOM if _surges(plan) else "")
            plan.wait(obstacle.reason, progress)
    plan.wait("RollingOut", progress)

    found = plan.observed.ours("Deployment", name_of(wanted))
    # A Deployment's conditions speak of an earlier spec until its controller has caught up.
    if (
        not found
        or found.get("status", {}).get("observedGeneration") != found["metadata"]["generation"]
    ):
        return
    if plan.status.pod_template != plan.sid.status.pod_template:
        return
    if (refusal := condition(found, "ReplicaFailure")).get("status") == "True":
        plan.stall("PodRefused", redacted(refusal["message"]))
    if condition(found, "Progressing").get("reason") == "ProgressDeadlineExceeded":
        plan.stall("StartupTimeout", f"no progress within spec.rollout.startupTimeout: {progress}")


def _with_workers(observed: Observed, leader: Object) -> list[Object]:
    """When one engine fails all do, so the one that failed with a cause of its own comes first."""
    pods = [leader, *observed.workers_of(leader)]
    return sorted(pods, key=_stopped_for_another)


def _stopped_for_another(pod: Object) -> tuple[bool, bool]:
    """Whether it surely did, and whether it may have."""
    if not (ended := containers(pod).get("engine", {}).get("lastState", {}).get("terminated")):
        return False, False
    words = last_words(ended)
    return not ended["exitCode"] or FOLLOWED in words, RAISED in words


def _has_started(pod: Object) -> bool:
    return bool(pod.get("status", {}).get("phase") == "Running")


def _describe_pods(plan: Plan) -> None:
    observed, runtime = plan.observed, plan.installation.runtime_image
    counts = [found.get("status", {}) for found in observed.children("Deployment")]
    plan.report(
        replicas=sum(count.get("replicas", 0) for count in counts),
        ready_replicas=sum(count.get("readyReplicas", 0) for count in counts),
        selector=f"{names.NAME}={plan.sid.metadata.name}",
        endpoint=serving.endpoint(plan.sid),
        outdated_pods=[name_of(p) for p in observed.serving_pods if _runtime_of(p) != runtime],
    )
    if observed.reports:
        plan.report(tenants_seen=max(report.tenants_seen for report in observed.reports.values()))


def _report_changed_files(plan: Plan, revision: Revision) -> None:
    """It lasts as long as a pod says so. What mends it depends on where the files are."""
    parts = measured_parts(plan.sid.spec.model, revision)
    extras = dict(zip([*(one.name for one in revision.adapters), DRAFT], parts[1:], strict=False))
    changes = {}
    for pod in map(name_of, staying_pods(plan.observed, revision.id)):
        if (report := plan.observed.reports.get(pod)) and report.engine:
            changes[pod] = report.engine.changed_files
            changes |= {worker.name: worker.changed_files for worker in report.workers}
    for pod, changed in changes.items():
        if files := changed[:10]:
            its = (part for name, part in extras.items() if files[0].startswith(f"{name}/"))
            advice = _how_to_mend(next(its, parts[0]), plan.sid.metadata.name)
            plan.stall("FilesChanged", f"{', '.join(files)} changed under pod {pod}; {advice}")


def _how_to_mend(part: Part, resource: str) -> str:
    restart = f"run `kubectl kvseal restart {resource}`"
    if part.source.claim:
        return f"no new pod will start until you undo that, or {restart} to accept it"
    if part.claim:
        return f"no new pod will start from the claim {part.claim}; {restart} to download it again"
    return "delete the pod, and the next will download what was measured"


def _runtime_of(pod: Object) -> str | None:
    # Not the container's image, which an admission webhook may have rewritten.
    image: str | None = pod["metadata"].get("annotations", {}).get(names.RUNTIME)
    return image
