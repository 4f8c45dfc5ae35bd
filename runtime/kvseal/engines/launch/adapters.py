"""The LoRA adapters of a revision, and private copies of them that are known to be those."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvseal.core.errors import ConfigError, KvsealError
from kvseal.engines.launch.verification import mismatch
from kvseal.provenance import files
from kvseal.provenance.fingerprint import fingerprint


def stamped() -> dict[str, str]:
    """Each adapter's weights hash, by its name."""
    try:
        hashes = json.loads(os.environ.get("KVSEAL_ADAPTERS") or "{}")
    except (ValueError, RecursionError):
        hashes = None
    if not isinstance(hashes, dict) or not all(isinstance(one, str) for one in hashes.values()):
        raise ConfigError("KVSEAL_ADAPTERS must be a JSON object of names and weights hashes")
    return hashes


def parse(given: Sequence[str], model_name: str) -> dict[str, Path]:
    """The folders of `--adapter NAME=FOLDER`, which must be just those that were measured."""
    folders: dict[str, Path] = {}
    for text in given:
        name, _, folder = text.partition("=")
        if not name or not folder:
            raise ConfigError(f"--adapter takes NAME=FOLDER, not {text!r}")
        if name in folders or name == model_name:
            raise ConfigError(f"the name {name} is given to more than one model or adapter")
        folders[name] = Path(folder).absolute()
    hashes = stamped()
    for name in sorted(folders.keys() - hashes.keys()):
        raise ConfigError(f"the adapter {name} is not in KVSEAL_ADAPTERS, so it was not measured")
    for name in sorted(hashes.keys() - folders.keys()):
        raise ConfigError(f"the adapter {name} is in KVSEAL_ADAPTERS, and has no --adapter")
    return folders


def copy_verified(folders: Mapping[str, Path], into: Path) -> dict[str, Path]:
    """An engine reads an adapter again whenever it likes, so it gets a copy that cannot change."""
    copies, hashes = {}, stamped()
    for index, (name, folder) in enumerate(folders.items()):
        copies[name] = copy = into / str(index)
        try:
            copy.mkdir()
            for file in files.sizes(folder):
                (copy / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / file, copy / file)
            found = fingerprint(copy).weights
        except OSError as error:
            raise KvsealError(
                f"cannot copy the adapter {name} to {into}: {error.strerror}"
            ) from None
        except KvsealError as error:
            raise KvsealError(str(error).replace(str(copy), str(folder))) from None
        if found != hashes[name]:
            raise mismatch(folder, f"the adapter {name}", "weights", found, hashes[name])
    return copies


def largest_rank(folders: Mapping[str, Path]) -> int:
    ranks: list[int] = []
    for name, folder in folders.items():
        try:
            config = json.loads((folder / "adapter_config.json").read_bytes())
            ranks += map(int, [config["r"], *(config.get("rank_pattern") or {}).values()])
        except (OSError, ValueError, OverflowError, KeyError, TypeError, AttributeError):
            raise ConfigError(
                f"the adapter {name} has no adapter_config.json that gives its rank, r"
            ) from None
    return max(ranks)
