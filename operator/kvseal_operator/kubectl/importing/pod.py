"""What a Deployment says of its pods, sorted into the resource's fields."""

from kvseal_operator.api.names import Object
from kvseal_operator.api.schema import seconds
from kvseal_operator.api.spec import Rollout
from kvseal_operator.kubectl.importing.draft import Draft
from kvseal_operator.kubectl.importing.engine import KEEP_DOWNLOADS, NOT_ROOT, Settings, is_roots
from kvseal_operator.kubectl.importing.stock import Container, Mount, Pod, Stock, Volume, Workload
from kvseal_operator.kubectl.validation import why_not_taken

# What the API server fills in, and what kvseal does anyway. Neither is worth a note.
USUAL: Object = {
    "restartPolicy": "Always",
    "dnsPolicy": "ClusterFirst",
    "schedulerName": "default-scheduler",
    "automountServiceAccountToken": False,
    "enableServiceLinks": False,
    "hostNetwork": False,
    "hostIPC": False,
    "hostPID": False,
    "privileged": False,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
IGNORED = ("imagePullPolicy", "terminationMessagePath", "terminationMessagePolicy")
USUAL_PACE = {"maxSurge": "25%", "maxUnavailable": "25%"}


def move_workload(draft: Draft, workload: Workload, engine: Container) -> None:
    pod = workload.spec.template.spec
    for other in pod.containers:
        if other is not engine:
            why = why_not_taken("podTemplate.spec", "containers")
            draft.leave_out(f"the container {other.name}", why or "")
    _move_tags(draft, workload)
    _move_pace(draft, workload)
    fields = dict(pod.others)
    if account := fields.pop("serviceAccount", None):
        fields.setdefault("serviceAccountName", account)
    own = engine.others | {"resources": _as_quantities(engine.others.get("resources"))}
    for section, given in (("podTemplate.spec", fields), ("engine", own)):
        for name, value in _sift(draft, section, given).items():
            draft.put(f"{section}.{name}", value)
    _move_security(draft, pod, engine)


def move_volumes(draft: Draft, stock: Stock, left: Settings) -> None:
    """Keep the mounts that the engine still needs, and their volumes."""
    if not (stock.workload and stock.container):
        return
    volumes = {volume.name: volume for volume in stock.workload.spec.template.spec.volumes}
    kept = []
    for mount in stock.container.volume_mounts:
        flags = [option.flag for option in left.options if any(map(mount.holds, option.values))]
        variables = [entry.name for entry in left.env.values() if mount.holds(entry.value)]
        volume = volumes.get(mount.name, Volume(name=mount.name))
        if not (why := _why_unmounted(draft, mount, volume, is_read=bool(flags or variables))):
            # Nothing may write to what was measured.
            shared = {"readOnly": True} if _holds_model(draft, volume) else {}
            kept.append(_sift(draft, "engine.volumeMounts", mount.chosen()) | shared)
            continue
        left.take_env(variables)
        draft.leave_out(", ".join([f"the mount {mount.mount_path}", *variables]), why)
        draft.problems += [f"{flag} names a file under {mount.mount_path}" for flag in flags]
    draft.put("engine.volumeMounts", kept)
    mounted = {mount["name"] for mount in kept}
    draft.put(
        "podTemplate.spec.volumes", [v.chosen() for v in volumes.values() if v.name in mounted]
    )


def _as_quantities(value: object) -> object:
    """A pod may say `cpu: 0.5`, where a custom resource must say `cpu: "0.5"`."""
    if isinstance(value, dict):
        return {key: _as_quantities(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) else value


def _why_unmounted(draft: Draft, mount: Mount, volume: Volume, *, is_read: bool) -> str | None:
    secret = (volume.secret or {}).get("secretName")
    if mount.mount_path.rstrip("/") == "/dev/shm":  # noqa: S108
        return "kvseal gives the engine a large one"
    for kind in volume.others:
        if why := why_not_taken("podTemplate.spec.volumes", kind):
            return why
    if is_roots(mount.mount_path):
        return f"{NOT_ROOT}; {KEEP_DOWNLOADS}"
    if is_read:
        return None
    if _holds_model(draft, volume):
        return "kvseal mounts the claims of spec.model itself"
    if secret and secret == draft.spec.get("gate", {}).get("tlsSecretName"):
        return "only the gate needs its Secret"
    if volume.persistent_volume_claim:
        return f"no flag or variable that is kept names it; {KEEP_DOWNLOADS}"
    return None


def _holds_model(draft: Draft, volume: Volume) -> bool:
    claim, model = (volume.persistent_volume_claim or {}).get("claimName"), draft.spec["model"]
    parts = (model, *model.get("adapters", ()), *filter(None, [model.get("draft")]))
    return any(f"{part['uri']}/".startswith(f"pvc://{claim}/") for part in parts)


def _move_tags(draft: Draft, workload: Workload) -> None:
    tags = workload.spec.template.metadata
    if tags.labels:
        draft.move("the pods' labels", "podTemplate.metadata.labels", tags.labels)
        draft.notes.append("note: a Service that selects those labels reaches the new pods too")
    if any(key.startswith("prometheus.io/") for key in tags.annotations):
        draft.leave_out("the prometheus.io annotations", "metrics are on port 8001, behind a token")
    stale = ("prometheus.io/", "kubectl.kubernetes.io/")
    kept = {key: value for key, value in tags.annotations.items() if not key.startswith(stale)}
    draft.put("podTemplate.metadata.annotations", kept)


def _move_pace(draft: Draft, workload: Workload) -> None:
    strategy = workload.spec.strategy
    if strategy.type == "Recreate":
        draft.move("the strategy Recreate", "rollout", {"maxSurge": 0, "maxUnavailable": 1})
    elif (pace := USUAL_PACE | strategy.rolling_update) != USUAL_PACE:
        draft.move("the strategy", "rollout", pace)
    grace = workload.spec.template.spec.termination_grace_period_seconds
    if grace > seconds(Rollout().drain_timeout):
        draft.move("terminationGracePeriodSeconds", "rollout.drainTimeout", f"{grace}s")


def _move_security(draft: Draft, pod: Pod, engine: Container) -> None:
    own = dict(engine.security_context.others)
    ids = pod.security_context | {k: own.pop(k) for k in ("runAsUser", "runAsGroup") if k in own}
    if ids.get("runAsUser") == 0:
        del ids["runAsUser"]
        draft.leave_out("runAsUser", NOT_ROOT)
    draft.put(
        "podTemplate.spec.securityContext", _sift(draft, "podTemplate.spec.securityContext", ids)
    )
    _sift(draft, "engine.securityContext", own)
    for capability in engine.security_context.capabilities.get("add", ()):
        if capability.removeprefix("CAP_") == "IPC_LOCK":
            draft.put("engine.securityContext.capabilities.add", ["IPC_LOCK"])
        else:
            draft.leave_out(capability, "an engine needs no capability but IPC_LOCK")


def _sift(draft: Draft, path: str, given: Object) -> Object:
    """The fields that a section of the spec takes. Others are left out, with the CRD's reason."""
    kept = {}
    for name, value in given.items():
        if name in IGNORED or (name in USUAL and USUAL[name] == value):
            continue
        if why := why_not_taken(path, name):
            draft.leave_out(name, why)
        else:
            kept[name] = value
    return kept
