"""`spec.model`: what is served, and where it comes from."""

from typing import Annotated

from pydantic import ConfigDict, Field

from kvseal.provenance.source import URI, URI_FORMS, Source
from kvseal_operator.api.names import Object
from kvseal_operator.api.schema import UNIQUE_NAMES, Model, ObjectName, Sha256, Text, matching

EVERYONE = "*"
Uri = Annotated[str, Field(max_length=512), matching(URI, f"must be {URI_FORMS}")]
SERVED_NAME = "[A-Za-z0-9][A-Za-z0-9_.:/+-]*"
ServedName = Annotated[
    str, Field(max_length=253), matching(SERVED_NAME, "must be letters, digits and _.:/+-")
]
# A stock engine's name for a model on a volume is its path.
Alias = Annotated[
    str,
    Field(max_length=253),
    matching("[A-Za-z0-9_.:/+@-]+", "must be letters, digits and _.:/+@-"),
]


class Adapter(Model):
    # The API server requires `tenants`, but a resource that it stored without them must parse.
    model_config = ConfigDict(json_schema_extra={"required": ["name", "uri", "tenants"]})

    name: ServedName
    """The name that clients ask for."""
    uri: Uri
    """Where the adapter is, in any form that a model's uri may take."""
    sha256: Sha256 | None = None
    """If set, an adapter whose weights measure otherwise stalls the rollout."""
    tenants: Annotated[list[Text], Field(max_length=1000)] | None = None
    """Who may list and use it; `["*"]` is everyone. It takes effect without a restart."""


class DraftModel(Model):
    uri: Uri
    """Where the draft model is, in any form that a model's uri may take."""
    sha256: Sha256 | None = None
    """If set, a draft model whose weights measure otherwise stalls the rollout."""


class ModelSpec(Model):
    uri: Uri
    """`hf://OWNER/REPO[@REVISION]`, `pvc://CLAIM[/PATH]` or `s3://BUCKET[/PATH]`."""
    name: ServedName | None = None
    """The name that clients ask for. By default, the repository or the last folder of the uri."""
    aliases: list[Alias] = Field(default_factory=list, max_length=32)
    """More names that clients may ask for. A change restarts the pods, in the same revision."""
    weights_sha256: Sha256 | None = None
    """If set, weights that measure otherwise stall the rollout."""
    tokenizer_sha256: Sha256 | None = None
    """The same for the tokenizer. With all hashes and a digest, a Job only resolves the branch."""
    adapters: Annotated[list[Adapter], Field(max_length=16), UNIQUE_NAMES] = Field(
        default_factory=list
    )
    """LoRA adapters, measured like weights."""
    draft: DraftModel | None = None
    """A separate model that proposes tokens, measured like weights. `engine.args` say how."""
    credentials_secret_name: ObjectName | None = None
    """A Secret whose entries become the env of each download: HF_TOKEN, HF_ENDPOINT, AWS_*."""
    cache_claim_name: ObjectName | None = None
    """A volume claim that keeps downloads, so that pods need not repeat them."""

    def measured(self) -> Object:
        """The settings that a measurement depends on."""
        ignored: Object = {"aliases": True, "adapters": {"__all__": {"tenants"}}}
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=ignored)

    def missing_tenants(self) -> list[str]:
        advice = f'add the tenants that may use this adapter, or ["{EVERYONE}"] for everyone'
        return [
            f"spec.model.adapters[{index}].tenants: required; {advice}"
            for index, adapter in enumerate(self.adapters)
            if adapter.tenants is None
        ]

    @property
    def served_name(self) -> str:
        return self.name or Source.parse(self.uri).served_name

    @property
    def extras(self) -> list[Adapter | DraftModel]:
        """What is measured after the model itself, in order."""
        return [*self.adapters, *filter(None, [self.draft])]

    @property
    def sources(self) -> list[Source]:
        return [Source.parse(uri) for uri in (self.uri, *(one.uri for one in self.extras))]

    @property
    def pins(self) -> list[str | None]:
        """The weights hash, if it is pinned, of each of the sources."""
        return [self.weights_sha256, *(one.sha256 for one in self.extras)]

    @property
    def is_downloaded(self) -> bool:
        return not all(source.claim for source in self.sources)

    @property
    def claims(self) -> list[str]:
        return sorted({one.claim or self.cache_claim_name or "" for one in self.sources} - {""})
