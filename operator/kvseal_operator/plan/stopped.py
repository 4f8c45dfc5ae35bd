"""The pods that have stopped, and what each zeroed. Their purge comes after they have gone."""

from kvseal.engines.launch.last_scrub import blocks_in
from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.status import StoppedPod
from kvseal_operator.plan.observed import containers, is_leaving, label, name_of
from kvseal_operator.plan.plan import Plan


def as_stopped(pod: Object) -> StoppedPod | None:
    """What a pod has confirmed, if its engine has run, and has stopped for good."""
    engine, revision = containers(pod).get("engine"), label(pod, names.REVISION)
    if not (engine and revision and is_leaving(pod)) or "running" in engine["state"]:
        return None
    # A worker's engine stops with its leader's, and may be started again before its pod is deleted.
    runs = [engine.get(state, {}).get("terminated") for state in ("state", "lastState")]
    counts = [blocks_in(run.get("message", "")) for run in runs if run]
    if not counts:
        return None
    blocks = None if counts[0] is None else sum(filter(None, counts))
    return StoppedPod(name=name_of(pod), revision=revision, blocks_zeroed=blocks)


def note_stopped_pods(plan: Plan) -> None:
    """Keep in status those that a purge is yet to count."""
    retired = {revision.id for revision in plan.status.retired}
    pods = {pod.name: pod for pod in (*plan.status.stopped_pods, *plan.observed.stopped)}
    deleted = plan.sid.metadata.deletion_timestamp
    plan.report(stopped_pods=[pod for pod in pods.values() if deleted or pod.revision in retired])
