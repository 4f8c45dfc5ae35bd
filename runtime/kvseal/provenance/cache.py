"""A volume of downloads that pods share. Each is in a folder named after its hashes."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from kvseal.core.errors import FingerprintError
from kvseal.provenance.fetch import fetch
from kvseal.provenance.fingerprint import Fingerprint, fingerprint
from kvseal.provenance.origins import FetchError
from kvseal.provenance.source import Source, cache_folder

DRAFT = ".download-"
ABANDONED_SECONDS = 24 * 3600


def fetch_into_cache(
    source: Source, cache: Path, *, adapter: bool
) -> tuple[Fingerprint, str | None]:
    """Download and measure. The model's folder appears whole or not at all."""
    with _draft(source, cache) as draft:
        return _fill(source, draft, adapter)


def require_in_cache(source: Source, wanted: Path, *, adapter: bool) -> None:
    """Download unless the cache has that folder, or another pod is about to put it there."""
    if wanted.is_dir():
        return
    with _draft(source, wanted.parent) as draft:
        measured = None if wanted.is_dir() else _fill(source, draft, adapter)[0]
    if measured and not wanted.is_dir():
        raise FetchError(
            f"{source} is no longer what was measured: its weights are {measured.weights}"
        )


def _fill(source: Source, draft: Path, adapter: bool) -> tuple[Fingerprint, str | None]:
    new = draft / "new"
    commit = fetch(source, new)
    measured = fingerprint(new)
    kept = draft.with_name(cache_folder(measured.weights, None if adapter else measured.tokenizer))
    if kept.exists() and not _holds(kept, measured):
        shutil.rmtree(draft / "damaged", ignore_errors=True)
        kept.rename(draft / "damaged")
    try:
        new.rename(kept)
    except OSError:
        # Another pod may have got there first.
        if not kept.is_dir():
            raise
    return measured, commit


def _holds(folder: Path, wanted: Fingerprint) -> bool:
    try:
        return fingerprint(folder) == wanted
    except FingerprintError:
        return False


@contextlib.contextmanager
def _draft(source: Source, cache: Path) -> Iterator[Path]:
    """The source's hidden folder, for one pod at a time. An unfinished download leaves it."""
    name = hashlib.sha256(f"{source.scheme}://{source.location}".encode()).hexdigest()[:16]
    draft = cache / f"{DRAFT}{name}"
    try:
        _drop_abandoned(cache)
        with _locked(draft):
            try:
                yield draft
            except FingerprintError:
                shutil.rmtree(draft, ignore_errors=True)
                raise
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise FetchError(f"cannot write to the cache in {cache}: {error.strerror}") from None


@contextlib.contextmanager
def _locked(draft: Path) -> Iterator[None]:
    """Hold the lock beside a draft. The kernel lets go of it when its holder is killed."""
    path = draft.with_suffix(".lock")
    while True:
        with path.open("a") as lock:
            # Some volumes have no locks.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            # The last holder deletes the file, and a lock on a deleted file keeps nobody out.
            if _is_at(path, lock.fileno()):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False


def _drop_abandoned(cache: Path) -> None:
    """Delete the drafts, of any source, to which nothing has been written for a day."""
    for draft in filter(Path.is_dir, cache.glob(f"{DRAFT}*")):
        # A file that vanishes meanwhile shows a download at work.
        with contextlib.suppress(OSError):
            written = max(path.lstat().st_mtime for path in (draft, *draft.rglob("*")))
            if time.time() - written > ABANDONED_SECONDS:
                draft.with_suffix(".lock").unlink(missing_ok=True)
                shutil.rmtree(draft)
