"""The user's volumes: which ConfigMaps, Secrets and claims they name, and what the engine sees."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from pydantic import AliasChoices, Field, ValidationError

from kvseal_operator.api.names import Object
from kvseal_operator.api.spec import Spec
from kvseal_operator.api.status import Report

Kind = Literal["ConfigMap", "Secret", "PersistentVolumeClaim"]
KINDS: dict[str, Kind] = {
    "configMap": "ConfigMap",
    "secret": "Secret",
    "persistentVolumeClaim": "PersistentVolumeClaim",
}


class Item(Report):
    key: str
    path: str


class Selection(Report):
    """What the sources of all three kinds have in common."""

    name: str = Field(validation_alias=AliasChoices("name", "secretName", "claimName"))
    optional: bool | None = None
    items: list[Item] | None = None


@dataclass(frozen=True)
class Source:
    """One object, as one volume shows it."""

    volume: str
    kind: Kind
    selection: Selection
    manifest: Object
    """The part of the volume that names it."""
    sub_paths: tuple[str, ...]
    """What the engine mounts of the volume. An empty path is all of it."""

    def shows(self, path: str) -> bool:
        return any(PurePosixPath(path).is_relative_to(part) for part in self.sub_paths)


def sources(volumes: list[Object], mounts: list[Object]) -> Iterator[Source]:
    """A malformed source is left out: the API server refuses it, in its own words."""
    for volume in volumes:
        name = volume["name"]
        sub_paths = tuple(mount.get("subPath", "") for mount in mounts if mount["name"] == name)
        projections = volume.get("projected", {}).get("sources")
        for part in projections if isinstance(projections, list) else [volume]:
            for field, kind in KINDS.items():
                with contextlib.suppress(KeyError, TypeError, ValidationError):
                    yield Source(
                        name, kind, Selection.model_validate(part[field]), part[field], sub_paths
                    )


def sources_in(spec: Spec) -> list[Source]:
    """Those that a pod waits for: every claim, and whatever else the engine mounts."""
    volumes = [volume.dump() for volume in spec.pod_template.spec.volumes or ()]
    found = sources(volumes, [mount.dump() for mount in spec.engine.volume_mounts])
    return [one for one in found if one.sub_paths or one.kind == "PersistentVolumeClaim"]


def engine_of(pod: Object) -> Object:
    """The engine's container, in a serving pod's spec."""
    engine: Object = next(one for one in pod["containers"] if one["name"] == "engine")
    return engine


def mounted_by(mounts: list[Object], volumes: list[Object]) -> list[Object]:
    wanted = {mount["name"] for mount in mounts}
    return [volume for volume in volumes if volume["name"] in wanted]
