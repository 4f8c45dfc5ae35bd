"""`spec.engine`: the engine's image and settings, less those that would undo a promise."""

import string
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field, StrictInt

from kvseal.engines.settings import MOST_NODES, EngineType
from kvseal.engines.supported import BY_NAME
from kvseal_operator.api import refused_fields
from kvseal_operator.api.refusals import FLAGS, VARIABLES
from kvseal_operator.api.refused_fields import refusing
from kvseal_operator.api.schema import (
    ADDED,
    Flag,
    Model,
    ObjectName,
    Passed,
    Rule,
    exactly_one,
    matching,
)

IMAGE = r"[a-z0-9][A-Za-z0-9._:/-]*(@sha256:[0-9a-f]{64})?"
QUANTITY = r"^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$"

_ENV_RULES = [
    matching("[A-Za-z_][A-Za-z0-9_]*", "must be the name of an environment variable"),
    Rule(
        "refused: kvseal sets KVSEAL_* and PYTHONPATH itself",
        "!self.startsWith('KVSEAL_') && self != 'PYTHONPATH'",
        lambda name: not name.startswith("KVSEAL_") and name != "PYTHONPATH",
    ),
]
Arg = Annotated[str, Field(max_length=4096), AfterValidator(FLAGS.check)]
EnvName = Annotated[str, Field(max_length=128), *_ENV_RULES]
Quantities = dict[str, Annotated[StrictInt, Field(ge=0)] | Annotated[str, Field(pattern=QUANTITY)]]
_UNITS: dict[str, float] = {
    "m": 0.001,
    **{unit: 1000**power for power, unit in enumerate(("", *"kMGTPE"))},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)},
}


def amount(quantity: int | str) -> float:
    """The number that one of `Quantities` stands for."""
    number = str(quantity).rstrip(string.ascii_letters)
    return float(number) * _UNITS[str(quantity).removeprefix(number)]


class KeyRef(Model):
    name: ObjectName
    key: str = Field(min_length=1, max_length=253)
    optional: Flag | None = None


class ValueFrom(Model):
    """The value is not part of the revision, so it must not change what is computed."""

    model_config = ConfigDict(json_schema_extra=refusing(refused_fields.VALUE_FROM))

    secret_key_ref: KeyRef | None = None
    field_ref: Passed | None = None
    """A field of the pod, such as `metadata.name`."""
    resource_field_ref: Passed | None = None
    """A request or a limit of the engine, such as `limits.cpu`."""


_ONE_SOURCE = exactly_one("secret_key_ref", "field_ref", "resource_field_ref")


class Env(Model):
    name: EnvName
    value: str | None = None
    value_from: Annotated[ValueFrom, _ONE_SOURCE] | None = None


_ONE_VALUE = Rule(
    "set value or valueFrom, not both",
    "!has(self.value) || !has(self.valueFrom)",
    lambda entry: entry.value is None or entry.value_from is None,
)
_OUTSIDE_OURS = Rule(
    "refused: /kvseal holds the runtime, the keys and the measured model",
    "!self.startsWith('/kvseal')",
    lambda path: not path.startswith("/kvseal"),
)
VolumeName = Annotated[
    str,
    Field(max_length=63),
    Rule(
        "refused: names that start with kvseal- are the operator's",
        "!self.startsWith('kvseal-')",
        lambda name: not name.startswith("kvseal-"),
    ),
]


class VolumeMount(Model):
    model_config = ConfigDict(json_schema_extra=refusing(refused_fields.VOLUME_MOUNT))

    name: VolumeName
    mount_path: Annotated[
        str,
        Field(max_length=512),
        matching(r"(/\.?[^/.][^/]*)+/?", "must be an absolute path, with no . or .. in it"),
        _OUTSIDE_OURS,
    ]
    sub_path: str | None = None
    read_only: Flag | None = None


class Resources(Model):
    requests: Quantities | None = None
    limits: Quantities | None = None


class ClaimUse(Model):
    name: ObjectName
    request: ObjectName | None = None


class EngineResources(Resources):
    claims: list[ClaimUse] | None = Field(default=None, max_length=32)
    """The entries of `podTemplate.spec.resourceClaims` whose devices the engine gets."""


Capability = Annotated[
    str,
    Field(max_length=64),
    matching("IPC_LOCK", "refused: an engine needs no capability but IPC_LOCK, for RDMA"),
]


class Capabilities(Model):
    model_config = ConfigDict(json_schema_extra=refusing(refused_fields.CAPABILITIES))

    add: list[Capability] = Field(max_length=16)
    """Only `IPC_LOCK`. The pod then needs the `privileged` Pod Security level."""


class EngineSecurity(Model):
    model_config = ConfigDict(json_schema_extra=refusing(refused_fields.ENGINE_SECURITY))

    capabilities: Capabilities | None = None


class Engine(Model):
    model_config = ConfigDict(
        json_schema_extra=refusing(refused_fields.ENGINE, [*FLAGS.rules(), *VARIABLES.rules()])
    )

    type: Literal["vLLM", "SGLang"] = "vLLM"
    """Which engine the image holds. `args` and `env` are that engine's own."""
    image: Annotated[
        str,
        Field(max_length=512),
        matching(IMAGE, "must be an image, such as vllm/vllm-openai:v0.35.0"),
    ]
    """The makers' own image. Its tag is resolved once, and pods run it by digest."""
    args: list[Arg] = Field(default_factory=list, max_length=128)
    """More arguments for the engine. Those that would undo a promise are refused."""
    env: list[Annotated[Env, _ONE_VALUE, AfterValidator(VARIABLES.check)]] = Field(
        default_factory=list, max_length=128
    )
    """More environment for the engine."""
    nodes: Annotated[StrictInt, Field(ge=1, le=MOST_NODES), ADDED] = 1
    """Pods in a replica. `args` give the parallelism of them all; `resources` are each one's."""
    resources: EngineResources | None = None
    """The engine's requests and limits, GPUs included. /dev/shm counts against its memory."""
    volume_mounts: list[VolumeMount] = Field(default_factory=list, max_length=32)
    """Where the engine sees volumes of `podTemplate`. A ConfigMap's files are in the revision."""
    security_context: EngineSecurity | None = None
    """What the engine may do beyond the `restricted` Pod Security level."""

    @property
    def capabilities(self) -> list[str]:
        wanted = self.security_context and self.security_context.capabilities
        return wanted.add if wanted else []

    @property
    def kind(self) -> EngineType:
        return BY_NAME[self.type]
