"""What is known of an engine from outside it, where it is not installed."""

import contextlib
import logging
import math
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from kvseal.core.errors import ConfigError
from kvseal.engines import arguments
from kvseal.engines.arguments import Option

log = logging.getLogger(__name__)

# Why a setting is refused.
MEASURED = "the engine serves the measured model and nothing else"
SERVED_NAME = "the served name is part of every boundary, so kvseal sets it"
ADAPTERS = "an adapter must be measured, so name it under model.adapters"
UNMEASURED_DRAFT = "a draft model must be measured, so name it under model.draft"
SOCKET = "the engine is reached only by the gate, over plain HTTP on a Unix socket"
ONE_SERVER = "salts are checked in one Python API server"
ONE_POD = "the model is verified in this pod alone"
NODES = "kvseal places the ranks itself; set engine.nodes, or KVSEAL_NODES with no operator"
HOOK = "kvseal enforces boundaries through this hook"
UNSEALED = "it would move cached state out of the engine unsealed"
EVENTS = "its events publish salts and token ids"
SHARED = "it keeps a cache that all tenants share"
LOGS = "it would write prompts or outputs to the log"
TOOLS = "the engine's own calls to a tool are outside every boundary"
CONFIG_FILE = "a file could hold any refused setting; pass its settings as flags"
OTHER_WEIGHTS = "it does not load the measured weights"
UNCHECKED = "kvseal cannot yet check or scrub the state that it keeps"
NOT_WITH_STORE = "the sealed store does not work with it; serve it without a store"

MOST_NODES = 64

# Models that are refused, by the names of their repositories.
ENCODER_DECODERS = {r"whisper": f"an encoder-decoder model: {UNCHECKED}"}


@dataclass(frozen=True)
class RefusedValue:
    """A setting that is refused for some of its values."""

    setting: str
    """A flag, FLAG.KEY for a key of a flag's JSON, or a variable."""
    matches: Callable[[str], bool]
    reason: str


def one_of(*values: str) -> Callable[[str], bool]:
    return lambda value: value.lower() in values


def other_than(*values: str) -> Callable[[str], bool]:
    return lambda value: value.lower() not in values


def over_one(value: str) -> bool:
    return _count(value) > 1


def given(_: str) -> bool:
    return True


def by_reason(table: Mapping[str, str]) -> dict[str, str]:
    """Each name's reason, from each reason's names."""
    return {name: reason for reason, names in table.items() for name in names.split()}


@dataclass(frozen=True)
class Refusal:
    name: str
    """The flag, by its full name, or the variable."""
    what: str
    reason: str

    def __str__(self) -> str:
        return f"{self.what} is refused: {self.reason}"


@dataclass(frozen=True, kw_only=True)
class EngineType:
    name: str
    tested_versions: tuple[str, ...]
    refused_flags: Mapping[str, str]
    """Each would undo a promise, whatever its value. It comes with the reason."""
    refused_env: Mapping[str, str]
    refused_values: Sequence[RefusedValue]
    """The pod has the last word on these, once the engine has worked out its config."""
    refused_with_store: Sequence[RefusedValue]
    unserved_models: Mapping[str, str]
    """Patterns of models' names. Only a model's config can tell for sure."""
    removed_flags: Mapping[str, str] = field(default_factory=dict)
    """Guides still give these, and the tested versions stop at them. Each comes with advice."""
    aliases: Mapping[str, str]
    """Other names of flags, but for those that are only cut short."""
    gpu_flags: Sequence[str]
    """The product of their values is how many GPUs the engine takes."""
    data_parallel_flags: Sequence[str]
    harmless_flags: Set[str]
    """Each takes one value, and says how much the engine does at once or how loudly, never what."""
    harmless_env: Set[str] = frozenset()

    @property
    def package(self) -> str:
        return self.name.lower()

    @property
    def launcher(self) -> str:
        return f"kvseal.engines.{self.package}"

    @cached_property
    def spellings(self) -> dict[str, str]:
        """Each known flag's full name. Refused ones come first, so that doubt is a refusal."""
        rules = (*self.refused_values, *self.refused_with_store)
        judged = [rule.setting.partition(".")[0] for rule in rules if rule.setting[0] == "-"]
        flags = (*self.refused_flags, *judged, *self.gpu_flags, *self.removed_flags)
        names = {flag: flag for flag in flags} | dict(self.aliases)
        return dict(sorted(names.items(), key=lambda pair: pair[1] not in self.refused_flags))

    def options(self, args: Iterable[str]) -> list[Option]:
        return arguments.parse(args, self.spellings)

    def refusal(self, args: Sequence[str], env_names: Iterable[str]) -> str | None:
        """The first setting that is refused by its name, or None. It never quotes a value."""
        return next(map(str, self._by_name(self.options(args), env_names)), None)

    def refusals(
        self, args: Sequence[str], env: Mapping[str, str], *, store: bool = False
    ) -> Iterator[Refusal]:
        """Every refusal that can be known without the engine and the model."""
        options = self.options(args)
        yield from self._by_name(options, env)
        for rule in (*self.refused_values, *(self.refused_with_store if store else ())):
            setting = rule.setting
            value = arguments.value_of(options, setting) if setting[0] == "-" else env.get(setting)
            if value is not None and rule.matches(value):
                what = setting if rule.matches is given else f"{setting}={shlex.quote(value)}"
                yield Refusal(setting.partition(".")[0], what, rule.reason)

    def gpus(self, args: Sequence[str]) -> int:
        options = self.options(args)
        return math.prod(_count(arguments.value_of(options, f) or "") for f in self.gpu_flags)

    def why_not_on(self, nodes: int, args: Sequence[str]) -> str | None:
        """Why these flags do not suit a replica of that many pods, if they do not."""
        options = self.options(args)
        for flag in self.data_parallel_flags if nodes > 1 else ():
            if over_one(arguments.value_of(options, flag) or ""):
                return (
                    f"{flag} is refused on several nodes: kvseal cannot yet reach a "
                    "data-parallel group outside the leader; use tensor or pipeline parallelism"
                )
        if (ranks := self.gpus(args)) % nodes:
            return (
                f"{nodes} nodes cannot share {ranks} rank{'s' * (ranks != 1)} evenly; set "
                f"{self.gpu_flags[0]} to the GPUs of all the nodes together"
            )
        return None

    def why_unserved(self, model: str) -> str | None:
        """What kind of model its name suggests, if that kind is refused."""
        kinds = self.unserved_models.items()
        return next((why for names, why in kinds if re.search(names, model.lower())), None)

    def warn_if_untested(self, version: str) -> None:
        if version.partition("+")[0] not in self.tested_versions:
            log.warning(
                "kvseal has not been tested with %s %s. It serves if every hook is in place and "
                "the self-test passes",
                self.name,
                version,
            )

    @contextlib.contextmanager
    def hooking(self, part: str) -> Iterator[None]:
        """A release that has moved something that we hook gets a refusal that says so."""
        try:
            yield
        except (AttributeError, ImportError) as error:
            raise ConfigError(
                f"this {self.name}'s {part} lacks a hook that kvseal needs ({error}); kvseal is "
                f"tested with {self.name} {' and '.join(self.tested_versions)}"
            ) from error

    def _by_name(self, options: Iterable[Option], env_names: Iterable[str]) -> Iterator[Refusal]:
        for flag in dict.fromkeys(option.flag for option in options):
            if flag in self.refused_flags:
                yield Refusal(flag, f"the engine flag {flag}", self.refused_flags[flag])
        for name in env_names:
            if name in self.refused_env:
                yield Refusal(name, f"the engine variable {name}", self.refused_env[name])


def _count(value: str) -> int:
    """What is no count is left for the engine to refuse."""
    return int(value) if re.fullmatch("[0-9]{1,9}", value) else 1


def unsupported_by_store(what: str) -> ConfigError:
    return ConfigError(f"the sealed store does not work with {what}; serve it without a store")
