"""Immutable copies of the ConfigMaps that the engine mounts, named after what they hold.

Pods mount the copies, so every pod of a revision reads the same files, whenever it starts.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.manifests import volumes
from kvseal_operator.manifests.common import child
from kvseal_operator.manifests.volumes import Source

Found = Mapping[tuple[str, str], Object]  # by kind and name
SECTIONS = ("data", "binaryData")


@dataclass(frozen=True)
class Copy:
    source: Source
    paths: dict[str, str]
    """The key behind each file that the engine can see."""
    manifest: Object

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])


def copies(sid: SecureInferenceDeployment, found: Found) -> list[Copy]:
    return _copies(sid, volumes.sources_in(sid.spec), found)


def is_copy(config_map: Object) -> bool:
    return bool(config_map.get("immutable"))


def mount_copies(sid: SecureInferenceDeployment, pod: Object, found: Found) -> None:
    """Point a serving pod's volumes at the copies."""
    theirs = [volume for volume in pod["volumes"] if not volume["name"].startswith("kvseal-")]
    mounted = volumes.sources(theirs, volumes.engine_of(pod)["volumeMounts"])
    for copy in _copies(sid, mounted, found):
        source = copy.source.manifest
        source["name"] = copy.name
        # A pod must wait for a copy that is missing, and not start without its files.
        source.pop("optional", None)
        if items := source.get("items"):
            source["items"] = [item for item in items if item["path"] in copy.paths]


def _copies(sid: SecureInferenceDeployment, sources: Iterable[Source], found: Found) -> list[Copy]:
    return [_copy(sid, one, found) for one in sources if one.kind == "ConfigMap" and one.sub_paths]


def _copy(sid: SecureInferenceDeployment, source: Source, found: Found) -> Copy:
    """Only of the entries that the engine can see, so that an edit of another is no rollout."""
    original = found.get(("ConfigMap", source.selection.name), {})
    keys = {key for section in SECTIONS for key in original.get(section, ())}
    paths = {item.path: item.key for item in source.selection.items or ()} or {k: k for k in keys}
    paths = {path: key for path, key in paths.items() if key in keys and source.shows(path)}
    content = {
        section: {k: value for k, value in original.get(section, {}).items() if k in paths.values()}
        for section in SECTIONS
    }
    # With no contents to go by, as in a preview, another name is taken to hold others.
    digest = names.digest(content if original else source.selection.name)
    name = names.child_name(sid.metadata.name, f"files-{digest}")
    return Copy(source, paths, child(sid, "v1", "ConfigMap", name) | content | {"immutable": True})
