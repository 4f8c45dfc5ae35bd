"""How a model, its adapters and its draft get into a pod: from a claim, a cache or a download."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvseal.provenance.source import Source, cache_folder
from kvseal_operator.api import names
from kvseal_operator.api.model import ModelSpec
from kvseal_operator.api.names import Object
from kvseal_operator.api.status import MeasuredAdapter, MeasuredDraft, Measurement
from kvseal_operator.manifests import containers
from kvseal_operator.manifests.common import Installation
from kvseal_operator.manifests.containers import container, env, mount, volume

MODEL, DRAFT = "model", "draft"
COMPILED = "/kvseal/compiled"


def part_names(model: ModelSpec | Measurement) -> list[str]:
    adapters = [f"adapter-{index}" for index in range(len(model.adapters))]
    return [MODEL, *adapters, *([DRAFT] if model.draft else [])]


@dataclass(frozen=True)
class Part:
    """The model, one adapter, or the draft model."""

    name: str
    source: Source
    spec: ModelSpec
    hashes: tuple[str, str | None] | None = None

    @property
    def claim(self) -> str | None:
        return self.source.claim or self.spec.cache_claim_name

    @property
    def volume_name(self) -> str:
        # A pod that names one claim in two volumes never starts.
        return f"claim-{names.digest(self.claim)[:8]}" if self.claim else "downloads"

    @property
    def root(self) -> str:
        return f"/kvseal/{self.volume_name}"

    @property
    def folder(self) -> str:
        if self.source.claim:
            # The whole claim is mounted: a hub snapshot links to files outside its own folder.
            return f"{self.root}/{self.source.path}".rstrip("/")
        if self.claim and self.hashes:
            return f"{self.root}/{cache_folder(*self.hashes)}"
        return self.root if self.claim else f"{self.root}/{self.name}"

    def measurer(self, installation: Installation, report: str) -> Object:
        caching = [self._cache_flag] if self.claim and not self.source.claim else []
        command = ["measure", str(self.source), self.folder, *caching, "--report", report]
        return self._container(self.name, installation, command)

    def fetcher(self, installation: Installation) -> Object:
        """Only a hash can name a folder of the cache, so filling one means measuring."""
        command = ["fetch", str(self.source), self.folder]
        if self.claim:
            command = [
                "measure",
                str(self.source),
                self.root,
                self._cache_flag,
                "--want",
                self.folder,
            ]
        return self._container(f"fetch-{self.name}", installation, command)

    def config_fetcher(self, installation: Installation) -> Object:
        """It leaves the weights out, unless they go to a cache from which pods will take them."""
        if self.claim:
            return self.fetcher(installation)
        command = ["fetch", str(self.source), self.folder, "--no-weights"]
        return self._container(f"fetch-{self.name}", installation, command)

    @property
    def _cache_flag(self) -> str:
        return "--cache=model" if self.name == MODEL else "--cache=adapter"

    def _container(self, name: str, installation: Installation, command: list[str]) -> Object:
        secret = self.spec.credentials_secret_name
        return container(
            name,
            installation.runtime_image,
            ["kvseal", *command],
            env=env({"HOME": containers.HOME} | containers.outbound_env(installation)),
            envFrom=[{"secretRef": {"name": secret}}] if secret and not self.source.claim else [],
            volumeMounts=[
                mount(self.volume_name, writable=not self.source.claim),
                mount("home", writable=True),
                mount("policy"),
            ],
        )


def measured_parts(spec: ModelSpec, measured: Measurement) -> list[Part]:
    found: list[Measurement | MeasuredAdapter | MeasuredDraft] = [measured, *measured.extras]
    return [
        Part(
            name,
            Source.parse(one.uri).at(one.commit),
            spec,
            (one.weights_sha256, measured.tokenizer_sha256 if name == MODEL else None),
        )
        for name, one in zip(part_names(measured), found, strict=True)
    ]


def volumes(parts: Iterable[Part]) -> dict[str, Object]:
    return {part.volume_name: volume(part.volume_name, **_source(part)) for part in parts}


def compiled_mounts(parts: Iterable[Part]) -> list[Object]:
    """The one folder of the cache's claim that an engine may write, if its pod has that claim."""
    cached = {p.volume_name for p in parts if p.claim and p.claim == p.spec.cache_claim_name}
    return [mount(name, COMPILED, writable=True) | {"subPath": "compiled"} for name in cached]


def _source(part: Part) -> Object:
    if not part.claim:
        return {}
    read_only = part.claim != part.spec.cache_claim_name
    return {"persistentVolumeClaim": {"claimName": part.claim, "readOnly": read_only}}
