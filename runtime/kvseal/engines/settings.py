"""What is known of an engine from outside it, where it is not installed."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from kvseal.core.errors import ConfigError

log = logging.getLogger(__name__)

# Why a setting is refused.
MEASURED = "the engine serves the measured model and nothing else"
SERVED_NAME = "the served name is part of every boundary, so kvseal sets it"
ADAPTERS = "an adapter must be measured, so name it under model.adapters"
SOCKET = "the engine is reached only by the gate, over plain HTTP on a Unix socket"
ONE_SERVER = "salts are checked in one Python API server"
ONE_POD = "the model is verified in this pod alone"
HOOK = "kvseal enforces boundaries through this hook"
UNSEALED = "it would move cached state out of the engine unsealed"
EVENTS = "its events publish salts and token ids"
SHARED = "it keeps a cache that all tenants share"
LOGS = "it would write prompts or outputs to the log"
TOOLS = "the engine's own calls to a tool are outside every boundary"
CONFIG_FILE = "a file could hold any refused setting; pass its settings as flags"


@dataclass(frozen=True, kw_only=True)
class EngineType:
    name: str
    tested_versions: tuple[str, ...]
    refused_flags: Mapping[str, str]
    """Each would undo a promise, whatever its value. It comes with the reason."""
    refused_env: Mapping[str, str]
    short_flags: Mapping[str, str] = field(default_factory=dict)
    not_abbreviations: Set[str] = frozenset()
    """Flags in their own right, which only look like the start of a refused one."""
    harmless_flags: Set[str]
    """Each takes one value, and says how much the engine does at once or how loudly, never what."""
    harmless_env: Set[str] = frozenset()

    @property
    def package(self) -> str:
        return self.name.lower()

    @property
    def launcher(self) -> str:
        return f"kvseal.engines.{self.package}"

    def refusal(self, args: Sequence[str], env_names: Sequence[str]) -> str | None:
        """Why an engine may not start with these, or None. It never quotes a value."""
        for arg in args:
            if flag := self._refused_flag(arg):
                return f"the engine flag {flag} is refused: {self.refused_flags[flag]}"
        for name in env_names:
            if name in self.refused_env:
                return f"the engine variable {name} is refused: {self.refused_env[name]}"
        return None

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

    def _refused_flag(self, arg: str) -> str | None:
        """The refused flag that the engine could take `arg` for.

        Its parser may read `_` as `-`, end a name at `=` or at a dotted key, and complete a name
        that is cut short.
        """
        name = re.split(r"[=.]", arg, maxsplit=1)[0].replace("_", "-")
        if not arg.startswith("-") or not name.strip("-") or name in self.not_abbreviations:
            return None
        if name in self.refused_flags:
            return name
        if name.startswith("--"):
            return next((flag for flag in self.refused_flags if flag.startswith(name)), None)
        for short, flag in self.short_flags.items():
            # A one-letter flag may have its value attached, as in -n2.
            if short.startswith(name) or name[:2] == short:
                return flag
        return None


def unsupported_by_store(what: str) -> ConfigError:
    return ConfigError(f"the sealed store does not work with {what}; serve it without a store")
