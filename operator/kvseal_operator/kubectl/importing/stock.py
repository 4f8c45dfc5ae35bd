"""A stock engine as somebody runs it today, found in a Deployment or in a command line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import PurePosixPath

from pydantic import ConfigDict, Field, ValidationError

from kvseal.core.errors import ConfigError
from kvseal.engines.arguments import is_flag
from kvseal.engines.settings import EngineType
from kvseal.engines.supported import BY_PACKAGE
from kvseal_operator.api.names import Object
from kvseal_operator.api.schema import Model, Passed, problems
from kvseal_operator.kubectl.importing import shell

WORKLOADS = ("Deployment", "StatefulSet")
_MODULES = {"vllm.entrypoints.openai.api_server": "vllm", "sglang.launch_server": "sglang"}
_IMAGE = re.compile(r"(?=.*(vllm|sglang))\w[\w.-]*(:\d+)?(/[\w.-]+)+(:[\w.-]+)?(@sha256:\w+)?")


class Part(Model):
    """A part of a Kubernetes object: the fields that are read here, and any others."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    @property
    def others(self) -> Object:
        return self.model_extra or {}


class Named(Part):
    name: str


class Variable(Named):
    value: str = ""
    value_from: dict[str, Passed] | None = None


class Mount(Named):
    mount_path: str
    sub_path: str = ""

    def holds(self, path: str) -> bool:
        return PurePosixPath(path).is_relative_to(self.mount_path)


class Volume(Named):
    persistent_volume_claim: Passed | None = None
    secret: Passed | None = None


class Security(Part):
    capabilities: dict[str, list[str]] = Field(default_factory=dict)


class Container(Named):
    image: str = ""
    command: list[str] = Field(default_factory=list)
    args: list[str] = Field(default_factory=list)
    env: list[Variable] = Field(default_factory=list)
    volume_mounts: list[Mount] = Field(default_factory=list)
    security_context: Security = Field(default_factory=Security)


class Pod(Part):
    containers: list[Container]
    volumes: list[Volume] = Field(default_factory=list)
    security_context: Passed = Field(default_factory=dict)
    termination_grace_period_seconds: int = 30


class Tags(Part):
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class Template(Part):
    metadata: Tags = Field(default_factory=Tags)
    spec: Pod


class Strategy(Part):
    type: str = "RollingUpdate"
    rolling_update: Passed = Field(default_factory=dict)


class WorkloadSpec(Part):
    replicas: int | None = None
    strategy: Strategy = Field(default_factory=Strategy)
    template: Template


class Workload(Part):
    metadata: Named
    spec: WorkloadSpec


@dataclass(frozen=True)
class Stock:
    kind: EngineType
    args: list[str]
    """What follows `vllm serve`, or its like."""
    env: list[Variable] = field(default_factory=list)
    image: str | None = None
    other_commands: list[str] = field(default_factory=list)
    """The first word of each other command in its script."""
    workload: Workload | None = None
    container: Container | None = None

    def volume_at(self, path: str) -> tuple[Volume, str] | None:
        """The volume that holds a path of the container, and the path inside that volume."""
        if not (self.workload and self.container):
            return None
        volumes = {volume.name: volume for volume in self.workload.spec.template.spec.volumes}
        for mount in sorted(self.container.volume_mounts, key=lambda one: -len(one.mount_path)):
            if mount.holds(path) and mount.name in volumes:
                inside = PurePosixPath(path).relative_to(mount.mount_path)
                return volumes[mount.name], "/".join((mount.sub_path / inside).parts)
        return None


def in_workload(found: Object) -> Iterator[Stock]:
    try:
        workload = Workload.model_validate(found)
    except ValidationError as error:
        raise ConfigError(f"a {found['kind']} is malformed: {problems(error)[0]}") from None
    for container in workload.spec.template.spec.containers:
        env: dict[str, str] = {}
        for entry in container.env:
            if not entry.value_from:
                env[entry.name] = _as_kubelet(entry.value, env)
        words = [_as_kubelet(word, env) for word in (*container.command, *container.args)]
        stock = (
            in_words(words, env) if container.command else _in_image(container.image, words, env)
        )
        if stock:
            own = [
                e if e.value_from else Variable(name=e.name, value=env[e.name])
                for e in container.env
            ]
            yield replace(
                stock,
                env=[*own, *stock.env],
                image=container.image,
                workload=workload,
                container=container,
            )


def in_script(script: str, env: dict[str, str]) -> Stock | None:
    found, others, exported = [], [], dict[str, str]()
    for words in shell.commands(script, env):
        if stock := in_words(words, env | exported):
            found.append(replace(stock, env=[*_variables(exported), *stock.env]))
        elif is_flag(words[0]):
            flag = words[0].partition("=")[0]
            raise ConfigError(f"a line starts with {flag}; end the line before it with a backslash")
        elif words[0] == "export":
            exported |= shell.assignments(words)
        elif words[0] != "set" and (word := _program(words)):
            others.append(word)
    if len(found) > 1:
        raise ConfigError(f"the script starts {len(found)} engines; give one at a time")
    return replace(found[0], other_commands=[*others, *found[0].other_commands]) if found else None


def in_words(words: list[str], env: dict[str, str]) -> Stock | None:
    """The engine that a command starts: itself, in a shell, or in a container."""
    for index, (word, following) in enumerate(pairwise(words)):
        program, rest = PurePosixPath(word).name, words[index + 2 :]
        stock = None
        if program in BY_PACKAGE and following == "serve":
            stock = Stock(BY_PACKAGE[program], rest)
        elif word == "-m" and following in _MODULES:
            stock = Stock(BY_PACKAGE[_MODULES[following]], rest)
        elif program in ("sh", "bash") and is_flag(following):
            stock = in_script(next((one for one in rest if not is_flag(one)), ""), env)
        elif program in ("docker", "podman") and following == "run":
            stock = _in_docker(rest, env)
        if stock:
            return replace(stock, env=[*_variables(shell.assignments(words[:index])), *stock.env])
    return None


def _in_docker(words: list[str], env: dict[str, str]) -> Stock | None:
    for index, image in enumerate(words):
        if _IMAGE.fullmatch(image) and (stock := _in_image(image, words[index + 1 :], env)):
            own = [part for word in words[:index] for part in re.split("(?<=^--env)=", word)]
            settings = [value for flag, value in pairwise(own) if flag in ("-e", "--env")]
            # A name alone hands on the shell's own variable.
            given = {name: env.get(name, f"$({name})") for name in settings if "=" not in name}
            given |= shell.assignments(settings)
            return replace(stock, image=image, env=[*_variables(given), *stock.env])
    return None


def _in_image(image: str, words: list[str], env: dict[str, str]) -> Stock | None:
    """vLLM's images start its server themselves, so their arguments need name no command."""
    if stock := in_words(words, env):
        return stock
    is_vllm = "vllm" in image and not re.search("router|exporter|proxy", image.rpartition("/")[2])
    return Stock(BY_PACKAGE["vllm"], words) if is_vllm and words else None


def _as_kubelet(text: str, env: dict[str, str]) -> str:
    """Replace `$(NAME)` where its value is known, and `$$` with `$`."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)


def _variables(values: dict[str, str]) -> list[Variable]:
    return [Variable(name=name, value=value) for name, value in values.items()]


def _program(words: list[str]) -> str | None:
    return next((word for word in words if not shell.ASSIGNMENT.match(word)), None)
