"""Whether a folder holds a whole model, and loads nothing that its fingerprint leaves out."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from kvseal.core.errors import FingerprintError
from kvseal.provenance.files import is_weights
from kvseal.provenance.spares import LOADED

MAX_JSON_BYTES = 256 << 20
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
LFS_POINTER_BYTES = 1024
# config.json can hand over to a file such as config.4.0.0.json.
CONFIG = re.compile(r"config(\.[^/]*)?\.json|tokenizer_config\.json")
SHARD = re.compile(r"(?P<stem>.*-)(?P<number>[0-9]{5})(?P<rest>-of-(?P<total>[0-9]{5,6})\.\w+)")


def check(folder: Path, sizes: Mapping[str, int], left_out: Collection[str]) -> None:
    """Raise FingerprintError unless the files, with the spare ones left out, are a whole model."""
    weights = list(filter(is_weights, sizes))
    indexed: set[str] = set()
    for name, size in sizes.items():
        if size < LFS_POINTER_BYTES and _read(folder / name).startswith(LFS_POINTER):
            raise FingerprintError(f"{folder / name} is a Git LFS pointer; run `git lfs pull`")
        if name.endswith((".safetensors.index.json", ".bin.index.json")):
            indexed |= _indexed(folder, name, sizes, left_out)
        elif CONFIG.fullmatch(name):
            _check_references(folder, name, sizes)
    if not weights:
        raise FingerprintError(f"{folder} holds no weights (.safetensors, .gguf, .bin, .pt, .pth)")
    for name in weights:
        if not sizes[name]:
            raise FingerprintError(f"{folder / name} is empty; download it again")
    _check_numbering(folder, [*weights, *left_out], indexed)


def _indexed(
    folder: Path, index: str, sizes: Mapping[str, int], left_out: Collection[str]
) -> set[str]:
    """The shards that an index names, once it is clear that none is missing."""
    weight_map = _load(folder / index, sizes[index]).get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(v) is str for v in weight_map.values()):
        raise FingerprintError(f"{folder / index} has no weight_map of file names")
    shards = {str(PurePosixPath(index).parent / shard) for shard in set(weight_map.values())}
    # Whatever the index that an engine loads names is not spare.
    missing = sorted(shards - sizes.keys() - set(() if index in LOADED else left_out))
    # A download of *.json and *.safetensors brings the index of the .bin files that it left out.
    unused = index.endswith(".bin.index.json") and len(missing) == len(shards)
    if missing and not (unused and any(name.endswith(".safetensors") for name in sizes)):
        raise _uncovered(folder, missing[0], index)
    return shards


def _check_references(folder: Path, config: str, sizes: Mapping[str, int]) -> None:
    """Refuse a setting that makes transformers load a file which the fingerprint leaves out."""
    for setting, value in _load(folder / config, sizes[config]).items():
        if setting == "transformers_weights" or setting.endswith(("_file", "_files")):
            for name in value if isinstance(value, list) else [value]:
                if not isinstance(name, str):
                    continue
                if not name.startswith("/"):
                    if str(PurePosixPath(name)) not in sizes and _exists(folder / name):
                        raise _uncovered(folder, name, config)
                # In a *_file it is a leftover of the machine that saved the model, and is ignored.
                elif not setting.endswith("_file"):
                    raise FingerprintError(
                        f"{folder / config} gives {setting} an absolute path, which a fingerprint "
                        "does not cover; name a file in the model's folder"
                    )


def _check_numbering(folder: Path, weights: list[str], indexed: set[str]) -> None:
    """Judge a series with no index, such as a split GGUF, by names like x-00001-of-00003."""
    series: dict[tuple[str, str, int], list[re.Match[str]]] = {}
    for shard in filter(None, map(SHARD.fullmatch, weights)):
        key = (shard["stem"], shard["rest"], int(shard["total"]))
        series.setdefault(key, []).append(shard)
    for (stem, rest, total), shards in series.items():
        # An index says what is complete. Some makers' numbers have gaps.
        if any(shard.string in indexed for shard in shards):
            continue
        numbers = {int(shard["number"]) for shard in shards}
        # Some series count from zero.
        first = 0 if 0 in numbers else 1
        for number in range(first, first + total):
            if number not in numbers:
                raise FingerprintError(f"the shard {folder / stem}{number:05}{rest} is missing")


def _uncovered(folder: Path, name: str, source: str) -> FingerprintError:
    if _exists(folder / name):
        return FingerprintError(
            f"{folder / source} names {name!r}, which a fingerprint does not cover; "
            "move it into the model's folder, under a name that is not hidden"
        )
    return FingerprintError(f"{folder / source} names the shard {name!r}, which is missing")


def _exists(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file can raise)


def _load(path: Path, size: int) -> dict[str, Any]:
    if size > MAX_JSON_BYTES:
        raise FingerprintError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, too large to be read")
    try:
        document = json.loads(_read(path))
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise FingerprintError(f"{path} is not a JSON object; download it again")
    return document


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FingerprintError(f"cannot read {path}: {error.strerror}") from None
