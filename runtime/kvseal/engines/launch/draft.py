"""A revision's separate draft model, which proposes tokens for speculative decoding."""

import os
from pathlib import Path

from kvseal.core.errors import ConfigError

# What status calls it, among the adapters, none of which can have that name.
NAME = "(draft)"
# The launcher notes the folder here for the engine's other processes.
FOLDER = "KVSEAL_DRAFT_FOLDER"


def stamped() -> str | None:
    """Its weights hash."""
    return os.environ.get("KVSEAL_DRAFT") or None


def adopt(given: Path | None) -> Path | None:
    """The folder of `--draft`, which must be given just if a draft was measured."""
    if given and not stamped():
        raise ConfigError("--draft is given and KVSEAL_DRAFT is not set, so it was not measured")
    if stamped() and not given:
        raise ConfigError("KVSEAL_DRAFT is set, and there is no --draft")
    os.environ[FOLDER] = str(given.absolute()) if given else ""
    return folder()


def folder() -> Path | None:
    """The folder that the launcher verifies."""
    return Path(path) if (path := os.environ.get(FOLDER)) else None
