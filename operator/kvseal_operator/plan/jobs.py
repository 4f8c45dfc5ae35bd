"""Running a Job until it reports, and again if it fails."""

import copy
import json
from dataclasses import dataclass
from datetime import datetime, timedelta

from kvseal_operator.api.names import Object
from kvseal_operator.manifests import placement
from kvseal_operator.plan.observed import condition, containers, created, name_of, owners
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.trouble import last_words, trouble


@dataclass(frozen=True)
class Reported:
    reports: dict[str, Object]
    """By container name."""
    pod: Object
    at: datetime


@dataclass(frozen=True)
class Failed:
    cause: str
    at: datetime


@dataclass(frozen=True)
class Running:
    note: str = ""
    reason: str | None = None
    """What its pod waits for, as a condition's reason."""


State = Reported | Failed | Running


def run_job(
    plan: Plan,
    wanted: Object,
    *,
    limit: timedelta,
    retry: timedelta,
    must_report: str | None = None,
) -> State:
    """`must_report` names a container whose status of 0 is not enough.

    A Job that is not among a plan's children is deleted, which is how one is retried.
    """
    job = next((job for job in plan.observed.jobs if name_of(job) == name_of(wanted)), None)
    state = _judge(plan, job, created(job) + limit) if job else Running()
    if isinstance(state, Reported) and must_report and not state.reports[must_report]:
        state = Failed(f"container {must_report} ended without a report", state.at)
    if isinstance(state, Failed):
        if plan.now >= state.at + retry:
            return state
        plan.wake_at(state.at + retry)
    elif job and isinstance(state, Running):
        plan.wake_at(created(job) + limit)
    plan.children.append(wanted)
    return state


def placed(plan: Plan, job: Object) -> Object:
    """A Job that pulls the engine's image, sent to a node that could serve if none does yet."""
    if plan.status.revision is None and placement.devices(plan.sid):
        used = {pod["spec"].get("nodeName") for pod in plan.observed.pods} - {None}
        job = copy.deepcopy(job)
        placement.place_before_any_pod(plan.sid, job["spec"]["template"]["spec"], sorted(used))
    return job


def earlier_failure(plan: Plan, reason: str) -> str | None:
    """The present spec's stall for this reason. A retry is no news, so it lasts until one works."""
    wanted = ("Stalled", reason, plan.sid.metadata.generation)
    found = plan.sid.status.conditions
    return next(
        (c.message for c in found if (c.type, c.reason, c.observed_generation) == wanted), None
    )


def _judge(plan: Plan, job: Object, deadline: datetime) -> State:
    pod = next((pod for pod in plan.observed.pods if job["metadata"]["uid"] in owners(pod)), None)
    if pod and (state := by_exits(job, pod)):
        return state
    if condition(job, "Failed") or (condition(job, "Complete") and not pod):
        cause = (pod or {}).get("status", {}).get("message") or "its pod is gone"
        return Failed(f"the Job ended without a report: {cause}", created(job))
    obstacle = trouble(pod) if pod else None
    if obstacle and obstacle.stalled:
        # The kubelet is retrying already, so a new Job can wait for the deadline.
        return Failed(obstacle.message, deadline)
    note = obstacle.message if obstacle else "" if pod else "It has no pod yet; see its events."
    if plan.now >= deadline:
        return Failed(f"Job {name_of(job)} did not report in time. {note}".strip(), deadline)
    return Running(note, obstacle.reason if obstacle else None)


def by_exits(job: Object, pod: Object) -> Reported | Failed | None:
    """By our own containers: a mesh's sidecar may keep the pod, and so the Job, running."""
    ours, reports, at = job["spec"]["template"]["spec"], {}, created(job)
    for name in (spec["name"] for spec in (*ours.get("initContainers", ()), *ours["containers"])):
        if not (ended := containers(pod).get(name, {}).get("state", {}).get("terminated")):
            continue
        reports[name] = _parse(ended.get("message", ""))
        if ended.get("finishedAt"):
            at = max(at, datetime.fromisoformat(ended["finishedAt"]))
        if ended["exitCode"] != 0:
            cause = reports[name].get("error") or f"container {name}: {last_words(ended)}"
            return Failed(str(cause), at)
    done = all(spec["name"] in reports for spec in ours["containers"])
    return Reported(reports, pod, at) if done else None


def _parse(message: str) -> Object:
    try:
        report = json.loads(message)
    except ValueError:
        return {}
    return report if isinstance(report, dict) else {}
