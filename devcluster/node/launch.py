"""From a container's spec to the process that runs it."""

from dataclasses import dataclass
from pathlib import Path

from devcluster.node import probes
from devcluster.node.api import Api, NotYet, Object
from devcluster.node.environment import BAD_CONFIG, expand, resolve_env
from devcluster.node.images import Image
from devcluster.node.process import Launch, Mount
from devcluster.node.volumes import Volumes


@dataclass(frozen=True)
class Host:
    """What the node gives every pod."""

    api: Api
    bwrap: Path
    registry: Path
    env: dict[str, str]
    folder: Path


async def plan_launch(
    host: Host, pod: Object, container: Object, image: Image, volumes: Volumes, files: list[Mount]
) -> Launch:
    if (
        feature := "native sidecars"
        if "restartPolicy" in container
        else probes.unsupported(container)
    ):
        raise NotYet(BAD_CONFIG, f"the dev node does not support {feature}")
    security = pod["spec"].get("securityContext", {}) | container.get("securityContext", {})
    user = security.get("runAsUser", image.user)
    if security.get("runAsNonRoot") and user == 0:
        raise NotYet(BAD_CONFIG, "container has runAsNonRoot and image will run as root")
    env = await resolve_env(host.api, pod, container)
    command = [expand(word, env) for word in container.get("command", ())] or [*image.entrypoint]
    name = pod["metadata"]["name"]
    return Launch(
        command=command + [expand(word, env) for word in container.get("args", ())],
        env={"HOME": "/", "HOSTNAME": name} | host.env | image.env | env,
        mounts=[
            *(Mount(Path(path), path) for path in image.paths),
            *(Mount(Path(source), target) for target, source in image.placed.items()),
            *(_mount(spec, volumes) for spec in container.get("volumeMounts", ())),
            *files,
        ],
        hostname=name,
        directory=container.get("workingDir", "/"),
        user=user,
        group=security.get("runAsGroup", 0),
        read_only_root=security.get("readOnlyRootFilesystem", False),
        limits=image.limits,
    )


def _mount(spec: Object, volumes: Volumes) -> Mount:
    source = volumes.folders[spec["name"]] / spec.get("subPath", "")
    if not source.exists():
        source.mkdir(parents=True)
    read_only = spec.get("readOnly", False) or volumes.read_only(spec["name"])
    return Mount(source, spec["mountPath"], read_only)
