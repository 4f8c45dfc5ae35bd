"""Checks that the model that an engine loads is the one that was measured, and stays so."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path

from kvseal.core.boundary import Provenance
from kvseal.core.errors import KvsealError
from kvseal.provenance import files
from kvseal.provenance.fingerprint import fingerprint

MOST_NAMES = 10


class Snapshot:
    """A folder's files as they are now, without their content."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._versions = _file_versions(folder)

    def changed(self) -> list[str]:
        """The files that have since been written, added or removed."""
        try:
            versions = _file_versions(self._folder)
        except (KvsealError, OSError):
            versions = {}
        return sorted({name for name, _ in self._versions.items() ^ versions.items()})


class Verification:
    """Make it before the engine opens the folder, and call `finish` once the engine has loaded."""

    def __init__(
        self,
        folder: Path,
        stamps: Provenance,
        on_failure: Callable[[Exception], None],
        adapters: Iterable[tuple[str, Path]] = (),
    ) -> None:
        self._folder = folder
        self._stamps = stamps
        self._on_failure = on_failure
        self._model = Snapshot(folder)
        self._adapters = {name: Snapshot(path) for name, path in adapters}
        self._hashed: Future[None] = Future()
        threading.Thread(target=self._hash, name="kvseal-verify", daemon=True).start()

    def finish(self) -> None:
        self._hashed.result()
        # The engine reads the files at other moments than we do, so they must have stood still.
        if changed := self._model.changed():
            raise KvsealError(
                f"{self._folder / changed[0]} changed while the engine was loading it"
            )

    def changed_files(self) -> list[str]:
        """What would stop the next start. It may block for as long as the volume does."""
        adapters = self._adapters.items()
        theirs = [f"{name}/{file}" for name, snapshot in adapters for file in snapshot.changed()]
        return (self._model.changed() + theirs)[:MOST_NAMES]

    def _hash(self) -> None:
        try:
            self._compare()
        except Exception as error:
            self._on_failure(error)
            self._hashed.set_exception(error)
        else:
            self._hashed.set_result(None)

    def _compare(self) -> None:
        measured = fingerprint(self._folder)
        for part, found, stamped in (
            ("weights", measured.weights, self._stamps.weights),
            ("tokenizer", measured.tokenizer, self._stamps.tokenizer),
        ):
            if found != stamped:
                raise mismatch(self._folder, "the model", part, found, stamped)


def mismatch(folder: Path, what: str, part: str, found: str, stamped: str) -> KvsealError:
    # The names come first, because Kubernetes shows only the start of a long message.
    modified = ", ".join(_modified_since_measuring(folder, part)[:MOST_NAMES])
    hint = f" (modified since: {modified})" if modified else ""
    return KvsealError(
        f"{folder} is not {what} that was measured{hint}: its {part} hash is {found}, "
        f"and this revision's is {stamped}"
    )


def _modified_since_measuring(folder: Path, part: str) -> list[str]:
    measured_at = os.environ.get("KVSEAL_MEASURED_AT", "")
    if not measured_at.isdecimal():
        return []
    return sorted(
        name
        for name, (_, modified_ns, _) in _file_versions(folder).items()
        if modified_ns // 10**9 >= int(measured_at)
        and files.is_tokenizer(name) == (part == "tokenizer")
    )


def _file_versions(folder: Path) -> dict[str, tuple[int, int, int]]:
    stats = {name: (folder / name).stat() for name in files.sizes(folder)}
    return {
        name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()
    }
