"""Checks that the model that an engine loads is the one that was measured, and stays so."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from kvseal.core.boundary import Provenance
from kvseal.core.errors import KvsealError
from kvseal.engines.launch import draft
from kvseal.provenance import files
from kvseal.provenance.fingerprint import Fingerprint, listing

MOST_NAMES = 10
# How often a serving pod looks for changes.
FILES_SECONDS = 5.0
UNREADABLE = "(cannot be read)"


class Version(NamedTuple):
    """What changes whenever a file is written, and also at a chmod or a touch."""

    size: int
    modified_ns: int
    changed_ns: int


class Snapshot:
    """A folder's files as they are now. Their contents are known once `measure` has returned."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._versions = _file_versions(folder)
        self._digests: Mapping[str, str] = {}
        # The last version of each file to be read, and whether it held what was measured.
        self._judged = {name: (version, True) for name, version in self._versions.items()}

    def measure(self) -> Fingerprint:
        measured = listing(self.folder)
        self._digests = measured.files
        return measured.fingerprint()

    def touched(self) -> list[str]:
        """The files that may since have been written, if only for a moment."""
        versions = _file_versions(self.folder)
        return sorted({name for name, _ in self._versions.items() ^ versions.items()})

    def changed(self) -> list[str]:
        """The files that have since been added or removed, or now hold something else."""
        try:
            versions = _file_versions(self.folder)
        except (KvsealError, OSError):
            return [f"{name} {UNREADABLE}" for name in sorted(self._versions)]
        found = list(self._versions.keys() ^ versions.keys())
        for name in self._versions.keys() & versions.keys():
            try:
                found += [] if self._is_as_measured(name, versions[name]) else [name]
            except OSError:
                found.append(f"{name} {UNREADABLE}")
        return sorted(found)

    def _is_as_measured(self, name: str, version: Version) -> bool:
        """Each version is read once at most, since a file can be many gigabytes."""
        if version.size != self._versions[name].size:
            return False
        if version != self._judged[name][0]:
            with (self.folder / name).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            self._judged[name] = (version, digest == self._digests.get(name))
        return self._judged[name][1]


class Verification:
    """Make it before the engine opens the folder, and call `finish` once the engine has loaded."""

    def __init__(
        self,
        folder: Path,
        stamps: Provenance,
        on_failure: Callable[[Exception], None],
        adapters: Iterable[tuple[str, Path]] = (),
        draft_folder: Path | None = None,
    ) -> None:
        self._folder = folder
        self._stamps = stamps
        self._on_failure = on_failure
        self._model = Snapshot(folder)
        self._adapters = {name: Snapshot(path) for name, path in adapters}
        self._draft = Snapshot(draft_folder) if draft_folder else None
        self._hashed: Future[None] = Future()
        threading.Thread(target=self._hash, name="kvseal-verify", daemon=True).start()

    def finish(self) -> None:
        self._hashed.result()
        # The engine may have read a change that was undone since, so contents prove nothing here.
        for loaded in filter(None, (self._model, self._draft)):
            if touched := loaded.touched():
                raise KvsealError(
                    f"{loaded.folder / touched[0]} changed while the engine was loading it, if "
                    "only its mode or times; the next start checks it again"
                )

    def changed_files(self) -> list[str]:
        """What would stop the next start. It blocks while it reads each file that was touched."""
        others = self._adapters | ({draft.NAME: self._draft} if self._draft else {})
        theirs = [
            f"{name}/{file}" for name, snapshot in others.items() for file in snapshot.changed()
        ]
        return (self._model.changed() + theirs)[:MOST_NAMES]

    def _hash(self) -> None:
        try:
            for adapter in self._adapters.values():
                adapter.measure()
            if self._draft and (found := self._draft.measure().weights) != draft.stamped():
                wanted = draft.stamped() or "not set"
                raise mismatch(self._draft.folder, "the draft model", "weights", found, wanted)
            self._compare(self._model.measure())
        except Exception as error:
            self._on_failure(error)
            self._hashed.set_exception(error)
        else:
            self._hashed.set_result(None)

    def _compare(self, measured: Fingerprint) -> None:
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


def _file_versions(folder: Path) -> dict[str, Version]:
    stats = {name: (folder / name).stat() for name in files.sizes(folder)}
    return {
        name: Version(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for name, stat in stats.items()
    }
