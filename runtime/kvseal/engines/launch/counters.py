"""Brings a worker's counters, such as its rejects from the store, to its leader's /metrics.

Each of an engine's processes counts in a file, and a scrape sums a folder of them. So the leader
is given a copy of each worker's files.
"""

import functools
import io
import logging
import os
import zipfile
from pathlib import Path

FOLDER = "PROMETHEUS_MULTIPROC_DIR"
SUMMED = ("counter", "histogram")
# A TCPStore drops a client that sends a value of over 8 MiB.
MOST_BYTES = 4 << 20

log = logging.getLogger(__name__)


def pack() -> bytes:
    """The same bytes, for as long as nothing is counted."""
    packed, folder = io.BytesIO(), Path(os.environ[FOLDER])
    with zipfile.ZipFile(packed, "w") as archive:
        for file in sorted(file for kind in SUMMED for file in folder.glob(f"{kind}_*.db")):
            archive.writestr(zipfile.ZipInfo(file.name), file.read_bytes(), zipfile.ZIP_DEFLATED, 1)
            if packed.tell() > MOST_BYTES:
                _warn_once("they are too many")
                return b""
    return packed.getvalue()


def adopt(node: int, packed: bytes) -> None:
    """Counters that cannot be copied stay as they were, and stop no engine."""
    try:
        _unpack(node, packed)
    except (OSError, zipfile.BadZipFile) as error:
        _warn_once(type(error).__name__)


@functools.cache
def _warn_once(why: str) -> None:
    log.warning("a worker's counters do not reach its leader's /metrics: %s", why)


def _unpack(node: int, packed: bytes) -> None:
    folder = Path(os.environ[FOLDER])
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        for name in archive.namelist():
            kind, _, process = name.removesuffix(".db").partition("_")
            if kind in SUMMED and process.isalnum() and (data := archive.read(name)):
                (whole := folder / f"node{node}.new").write_bytes(data)
                whole.replace(folder / f"{kind}_node{node}-{process}.db")
