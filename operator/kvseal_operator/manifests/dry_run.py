"""The Job in which an engine judges a pod's settings. It is cut from that pod's own template."""

from kvseal_operator.api.engine import amount
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.api.status import Revision
from kvseal_operator.manifests import containers, models, volumes
from kvseal_operator.manifests.common import Installation
from kvseal_operator.manifests.jobs import REPORT, engine_job

ENGINE = "engine"
# The makers' images ask for every GPU of their node, and those are busy serving.
NO_GPU = {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""}
# Ample to import an engine in. A quota may have no room for a second of the engine's own limit.
MOST_MEMORY = "8Gi"
# Every Job has these.
COMMON_VOLUMES = ("kvseal-home", "kvseal-policy")


def dry_run_job(
    sid: SecureInferenceDeployment,
    revision: Revision,
    serving: Object,
    suffix: str,
    installation: Installation,
) -> Object:
    """`serving` is the spec of the revision's pods."""
    parts = models.measured_parts(sid.spec.model, revision)
    inject = next(one for one in serving["initContainers"] if one["name"] == "inject")
    fetchers = [part.config_fetcher(installation) for part in parts if not part.source.claim]
    engine = _engine(volumes.engine_of(serving), sid.spec.engine.kind.launcher)
    mounts = [mount for mount in engine["volumeMounts"] if mount["name"] not in COMMON_VOLUMES]
    pod = {
        "initContainers": [inject, *fetchers],
        "containers": [engine],
        "volumes": [_plain(volume) for volume in volumes.mounted_by(mounts, serving["volumes"])],
    }
    return engine_job(sid, suffix, pod, installation)


def _engine(serving: Object, launcher: str) -> Object:
    """The same image, flags, env and files, with no GPU and no keyring."""
    command, at = serving["command"], serving["command"].index(launcher)
    engine = containers.container(
        ENGINE,
        serving["image"],
        [],
        env=[one for one in serving["env"] if one["name"] not in NO_GPU] + containers.env(NO_GPU),
        volumeMounts=[one for one in serving["volumeMounts"] if one["name"] != "kvseal-keys"],
    )
    # Its words are escaped already.
    engine["command"] = [*command[:at], f"{launcher}.dry_run", "--report", REPORT]
    engine["command"] += command[at + 1 :]
    # Or it would get a LimitRange's default, which may be too little to import an engine in.
    if memory := serving["resources"].get("limits", {}).get("memory"):
        engine["resources"]["limits"] = {"memory": min(memory, MOST_MEMORY, key=amount)}
    return engine


def _plain(volume: Object) -> Object:
    """A kubelet mounts huge pages only for a pod that asks for some."""
    medium = str(volume.get("emptyDir", {}).get("medium"))
    return volume | {"emptyDir": {}} if medium.startswith("HugePages") else volume
