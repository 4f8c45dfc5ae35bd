"""Images: a name that stands for some local folders and the env that goes with them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from devcluster.node.api import NotYet

REGISTRY = "images.json"


@dataclass(frozen=True)
class Image:
    name: str
    digest: str
    paths: Sequence[str]
    env: dict[str, str]
    entrypoint: Sequence[str] = ()
    user: int = 0
    placed: dict[str, str] = field(default_factory=dict)
    """Folders that lie elsewhere in a container than on this machine, by their path in it."""
    limits: Sequence[str] = ()
    """Flags of `prlimit`, for each process of its containers."""

    @property
    def id(self) -> str:
        return f"{_parse(self.name)[0]}@{self.digest}"


def push(registry: Path, *images: Image) -> None:
    """The newest image with a tag has it. An older one can still be pulled by its digest."""
    draft = registry.with_suffix(".draft")
    draft.write_text(json.dumps([asdict(image) for image in (*images, *_images_in(registry))]))
    draft.replace(registry)


def _images_in(registry: Path) -> list[Image]:
    return [Image(**one) for one in json.loads(registry.read_text())] if registry.exists() else []


def pull(registry: Path, reference: str) -> Image:
    repository, tag, digest = _parse(reference)
    images = _images_in(registry)
    for image in images:
        its_repository, its_tag, _ = _parse(image.name)
        if repository == its_repository and (digest == image.digest if digest else tag == its_tag):
            return image
    known = ", ".join(image.name for image in images)
    raise NotYet("ErrImagePull", f"the dev cluster has no image {reference}; it has {known}")


def _parse(reference: str) -> tuple[str, str, str]:
    name, _, digest = reference.partition("@")
    folder, slash, last = name.rpartition("/")
    last, _, tag = last.partition(":")
    registry = folder.partition("/")[0]
    if not ("." in registry or ":" in registry or registry == "localhost"):
        folder = f"docker.io/{folder}" if slash else "docker.io/library"
    return f"{folder}/{last}", tag or "latest", digest
