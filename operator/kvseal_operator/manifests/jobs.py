"""The Jobs that measure a model, and purge or scan a store. They report as they terminate."""

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.api.status import StoreRef
from kvseal_operator.manifests import common, containers, models, placement
from kvseal_operator.manifests.common import Installation
from kvseal_operator.manifests.containers import container

IMAGE_PROBE = "engine-image"
PURGER = "purge"
SCANNER = "scan"
REPORT = "/dev/termination-log"


def _probe(image: str) -> Object:
    """Only a node knows what a tag stands for. It says so once it has run the image."""
    return container(IMAGE_PROBE, image, ["python3", "-c", ""], imagePullPolicy="Always")


def image_job(sid: SecureInferenceDeployment, image: str, installation: Installation) -> Object:
    inputs = [image, sid.spec.pod_template.chosen(), sid.metadata.annotations.get(names.RESTART)]
    pod = {"containers": [_probe(image)]}
    return engine_job(sid, f"image-{names.digest(inputs)[:8]}", pod, installation)


def measure_job(
    sid: SecureInferenceDeployment, parts: list[models.Part], image: str, installation: Installation
) -> Object:
    """With no parts, it only shows which node, and so which region, the pods would be given."""
    measurers = [part.measurer(installation, REPORT) for part in parts]
    pod = {
        "initContainers": [_probe(image)] if measurers else [],
        "containers": measurers or [_probe(image)],
        "volumes": list(models.volumes(parts).values()),
    }
    # Whatever could change the answer, or mend a failure, names another Job.
    spec, known = sid.spec, sid.status.revision
    inputs: list[object] = [
        spec.model.measured(),
        spec.engine.image,
        spec.pod_template.chosen(),
        spec.region,
        spec.zone,
    ]
    inputs += [known and known.id, sid.metadata.annotations.get(names.RESTART)]
    inputs += [] if known else placement.first_jobs_devices(sid).items()
    return engine_job(sid, f"measure-{names.digest(inputs)[:8]}", pod, installation)


def purge_job(
    sid: SecureInferenceDeployment,
    purge: CachePurge,
    store: StoreRef,
    tenant_label: str | None,
    installation: Installation,
) -> Object:
    command = ["kvseal", "store", "purge", "--prefix", common.store_prefix(sid), "--report", REPORT]
    if purge.spec.revision:
        command += ["--revision", purge.spec.revision]
    else:
        command += ["--tenant-label", tenant_label] if tenant_label else ["--all"]
    if purge.status.generation:
        command += ["--before-generation", str(purge.status.generation)]
    suffix = f"purge-{names.digest(purge.metadata.uid, store.dump())[:8]}"
    return job(sid, suffix, _at_store(sid, PURGER, command, store, installation), installation)


def scan_job(
    sid: SecureInferenceDeployment,
    store: StoreRef,
    tenant_label: str | None,
    ttl: int,
    installation: Installation,
) -> Object:
    """The plugin's Job. It has no owner, or the operator would delete it as one it did not plan."""
    command = ["kvseal", "store", "scan", "--prefix", common.store_prefix(sid), "--report", REPORT]
    command += ["--ttl", str(ttl), *(["--tenant-label", tenant_label] if tenant_label else [])]
    scan = job(sid, "scan", _at_store(sid, SCANNER, command, store, installation), installation)
    scan["metadata"] = {
        "generateName": f"{scan['metadata']['name']}-",
        "namespace": sid.metadata.namespace,
    }
    scan["spec"]["ttlSecondsAfterFinished"] = 300
    return scan


def _at_store(
    sid: SecureInferenceDeployment,
    name: str,
    command: list[str],
    store: StoreRef,
    installation: Installation,
) -> Object:
    """A pod that reaches a store as the engine does: by its URL, with the files that this names."""
    env = [*containers.store_env(store), *containers.env(containers.outbound_env(installation))]
    files = next((one for one in sid.status.store_files if one.store == store), None)
    mounts = [containers.mount("policy"), *(files.mounts if files else ())]
    image = installation.runtime_image
    return {
        "containers": [container(name, image, command, env=env, volumeMounts=mounts)],
        "volumes": files.volumes if files else [],
    }


def engine_job(
    sid: SecureInferenceDeployment, suffix: str, pod: Object, installation: Installation
) -> Object:
    """A Job that pulls the engine's image, which is many gigabytes."""
    wanted = job(sid, suffix, pod, installation)
    placement.prefer_serving_nodes(sid, wanted["spec"]["template"]["spec"]["affinity"])
    return wanted


def job(
    sid: SecureInferenceDeployment, suffix: str, pod: Object, installation: Installation
) -> Object:
    pod |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": 5}
    # It is never ready, so that no Service which selects the user's labels sends requests to it.
    pod["readinessGates"] = [{"conditionType": f"{names.GROUP}/serves"}]
    # The operator retries, because beside a mesh's sidecar a failed pod never ends.
    spec = {"backoffLimit": 0, "template": placement.template(sid, installation, pod)}
    name = names.child_name(sid.metadata.name, suffix)
    return common.child(sid, "batch/v1", "Job", name) | {"spec": spec}
