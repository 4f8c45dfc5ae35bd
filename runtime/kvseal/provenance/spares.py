"""Spare copies of a model's weights, which no engine loads, and the list that stands in for them.

A download leaves them out and lists their hashes. So a folder has the same fingerprint with them
or without, and every file that is in it is still hashed.
"""

import re
from collections.abc import Collection
from pathlib import Path

from kvseal.core.errors import FingerprintError
from kvseal.provenance.files import is_weights

LIST = "spare-weights.sha256"
MAX_LIST_BYTES = 1 << 20
# Both engines load these before any other format, and from no folder below.
LOADED = ("model.safetensors", "model.safetensors.index.json")
FOLDERS = ("original/", "metal/", "openvino/")
BESIDE = re.compile(r"pytorch_model(-[0-9]+-of-[0-9]+)?\.bin|consolidated\.[0-9]+\.pth")
LINE = re.compile(r"(?P<sha256>[0-9a-f]{64}) [ *](\./)?(?P<name>[^\\]+)")


def is_spare(name: str, others: Collection[str]) -> bool:
    """Whether a file holds weights that an engine passes over for one of the others."""
    placed = name.startswith(FOLDERS) or bool(BESIDE.fullmatch(name))
    return placed and is_weights(name) and any(loaded in others for loaded in LOADED)


def left_out(folder: Path, present: Collection[str]) -> dict[str, str]:
    """The SHA-256 of each spare file that the folder lists and does not hold."""
    if LIST not in present:
        return {}
    path, listed = folder / LIST, {}
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = file.read(MAX_LIST_BYTES).splitlines()
    except OSError as error:
        raise FingerprintError(f"cannot read {path}: {error.strerror}") from None
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line:
            continue
        if not (entry := LINE.fullmatch(line)):
            raise FingerprintError(f"line {number} of {path} is not as sha256sum writes it")
        if entry["name"] in present:
            continue
        if not is_spare(entry["name"], present):
            raise FingerprintError(
                f"{path} lists {entry['name']!r}, which is no spare copy of the weights; "
                "put that file back"
            )
        listed[entry["name"]] = entry["sha256"]
    return listed
