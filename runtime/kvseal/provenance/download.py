"""A folder that a download fills, and that a later one can go on filling."""

import contextlib
import json
import os
import shutil
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Self

from kvseal.provenance.files import matters

# Hidden, so no fingerprint counts them.
JOURNAL = ".kvseal-fetched"
PIECES = ".kvseal-pieces"


class Download:
    """A file appears whole or not at all. A journal has the version of each that has appeared."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._pieces = folder, folder / PIECES
        self._versions: dict[str, str] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        # Neither the hub's client nor S3's can go on with part of a file.
        shutil.rmtree(self._pieces, ignore_errors=True)
        self._pieces.mkdir(parents=True, exist_ok=True)
        journal = self._folder / JOURNAL
        for line in journal.read_bytes().splitlines() if journal.exists() else ():
            # A line that was cut short costs one file's download.
            with contextlib.suppress(ValueError, TypeError):
                self._versions.update([json.loads(line)])
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self._pieces, ignore_errors=True)

    def has(self, name: str, version: str) -> bool:
        return self._versions.get(name) == version and (self._folder / name).is_file()

    def add(self, name: str, version: str, write: Callable[[Path], object]) -> None:
        """`write` makes the file, under its name, in the folder that it is given."""
        piece, target = self._pieces / name, self._folder / name
        write(self._pieces)
        with piece.open("rb") as file:
            # Or the journal could outlive the contents, when a node loses power.
            os.fsync(file.fileno())
        target.parent.mkdir(parents=True, exist_ok=True)
        piece.replace(target)
        with self._lock, (self._folder / JOURNAL).open("a") as journal:
            journal.write(json.dumps([name, version]) + "\n")
            self._versions[name] = version

    def keep_only(self, names: Collection[str]) -> None:
        """Delete the other files that earlier downloads made, and nothing else."""
        for name in filter(matters, map(str, self._versions.keys() - names)):
            (self._folder / name).unlink(missing_ok=True)
