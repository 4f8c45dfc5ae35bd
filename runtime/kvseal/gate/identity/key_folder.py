"""Reading a folder of key files, and telling cheaply whether one has changed since."""

import os
import stat
import time
from dataclasses import dataclass
from pathlib import Path

from kvseal.gate.identity import key_file
from kvseal.gate.identity.key_file import KeyFile

MAX_FILE_BYTES = 2**20  # all that a Secret can hold
# A file's clock ticks coarsely, so one that changed this lately could change again unnoticed.
SETTLING_NANOSECONDS = 50_000_000

# A file's inode, time of change and size.
Stamp = tuple[int, int, int]
MISSING: Stamp = (0, 0, 0)


@dataclass(frozen=True)
class TenantFile:
    """A tenant's keys, and the stamp that its file had when they were read."""

    keys: KeyFile
    stamp: Stamp | None
    """None if it may already be out of date."""


def stamp_of(path: str | Path, folder: int | None = None) -> Stamp:
    try:
        found = os.stat(path, dir_fd=folder)
    except OSError:
        return MISSING
    return found.st_ino, found.st_ctime_ns, found.st_size


def settled(stamp: Stamp) -> Stamp | None:
    """The stamp, or None if it is too recent to show the next change."""
    return stamp if abs(time.time_ns() - stamp[1]) > SETTLING_NANOSECONDS else None


def names_a_tenant(name: str) -> bool:
    """Whether a file is a tenant's. An editor's backup is not: it would keep revoked keys alive."""
    return not name.startswith((".", "#")) and not name.endswith(("~", ".bak", ".orig"))


def read(folder: Path, known: dict[str, TenantFile]) -> dict[str, TenantFile]:
    """Each tenant's file. Those of `known` that have not changed are not opened."""
    # A kubelet swaps `..data` to a new folder and then deletes the old one. Reading through the
    # link's target, until it holds still, never mixes two versions or sees half of one.
    link = folder / "..data"
    while True:
        version = link.readlink() if link.is_symlink() else None
        try:
            files = _read_version(folder / (version or ""), known)
        except FileNotFoundError:
            if version is None or link.readlink() == version:
                raise
        else:
            if version is None or link.readlink() == version:
                return files


def _read_version(path: Path, known: dict[str, TenantFile]) -> dict[str, TenantFile]:
    folder, files = os.open(path, os.O_RDONLY | os.O_DIRECTORY), {}
    try:
        for name in filter(names_a_tenant, os.listdir(folder)):  # noqa: PTH208
            stamp, file = stamp_of(name, folder), known.get(name)
            if not file or file.stamp != stamp:
                file = _read_file(name, folder, settled(stamp))
            files[name] = file
    finally:
        os.close(folder)
    return files


def _read_file(name: str, folder: int, stamp: Stamp | None) -> TenantFile:
    try:
        return TenantFile(_keys_in(name, folder), stamp)
    except OSError as error:
        # With no stamp it is tried again, since the fault may pass while the file stays the same.
        return TenantFile(KeyFile(problems=(f"it cannot be read: {error.strerror}",)), None)


def _keys_in(name: str, folder: int) -> KeyFile:
    # Opening a pipe would otherwise wait for its writer.
    file = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder)
    try:
        found = os.fstat(file)
        if not stat.S_ISREG(found.st_mode):
            return KeyFile(problems=("it is not a file",))
        if found.st_size > MAX_FILE_BYTES:
            return KeyFile(problems=(f"it is larger than {MAX_FILE_BYTES >> 20} MiB",))
        return key_file.parse(os.read(file, found.st_size))
    finally:
        os.close(file)
