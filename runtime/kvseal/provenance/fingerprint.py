"""A model's fingerprint: the SHA-256 of the sorted `sha256sum` lines of the files that matter.

A line is the file's hash in hex, two spaces, its path from the model's folder, and a newline. Lines
are sorted as bytes. The tokenizer's files make one hash, and all other files make `weights`. With
no tokenizer files, the GGUF files enter both. With neither, as for an adapter, `tokenizer` is the
hash of no bytes. The list of spare weights enters no hash, but its lines stand in for absent files.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from kvseal.core.errors import FingerprintError
from kvseal.provenance import completeness, files, spares
from kvseal.provenance.files import matters

__all__ = ["Fingerprint", "fingerprint", "matters"]

# Small enough to stay in a core's cache between the read and the hash.
CHUNK_BYTES = 1 << 18
MAX_THREADS = 32


@dataclass(frozen=True)
class Fingerprint:
    weights: str
    tokenizer: str


@dataclass(frozen=True)
class Listing:
    """The `sha256sum` lines behind each hash, in order, and the hash of each file that was read."""

    weights: bytes
    tokenizer: bytes
    files: Mapping[str, str]

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(*(hashlib.sha256(x).hexdigest() for x in (self.weights, self.tokenizer)))


def fingerprint(folder: str | os.PathLike[str], *, progress: bool = False) -> Fingerprint:
    """Hash a model's folder, or raise a FingerprintError that names the file at fault."""
    return listing(Path(folder), progress=progress).fingerprint()


def listing(folder: Path, *, progress: bool = False) -> Listing:
    sizes = files.sizes(folder)
    left_out = spares.left_out(folder, sizes)
    completeness.check(folder, sizes, left_out)
    with _progress(sum(sizes.values()), progress) as advance:
        read = _hash_all(folder, sizes, advance)
    digests = read | left_out
    digests.pop(spares.LIST, None)
    tokenizer = set(filter(files.is_tokenizer, digests))
    # A GGUF file carries its tokenizer inside.
    embedded = {name for name in digests if name.endswith(".gguf")}
    return Listing(
        sha256sum(digests, digests.keys() - tokenizer),
        sha256sum(digests, tokenizer or embedded),
        read,
    )


def sha256sum(digests: Mapping[str, str], names: Iterable[str]) -> bytes:
    """The lines that `sha256sum` would print for the names, sorted."""
    return b"".join(sorted(os.fsencode(f"{digests[name]}  {name}\n") for name in names))


def _hash_all(
    folder: Path, sizes: Mapping[str, int], advance: Callable[[int], object]
) -> dict[str, str]:
    stop = threading.Event()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS), "kvseal-hash") as pool:
        try:
            # The largest first, so that no thread is left with a long file at the end.
            jobs = {
                pool.submit(_hash, folder / name, sizes[name], advance, stop): name
                for name in sorted(sizes, key=sizes.__getitem__, reverse=True)
            }
            return {jobs[job]: job.result() for job in as_completed(jobs)}
        finally:
            # After an error or Ctrl-C, the other threads should not read on for minutes.
            stop.set()


def _hash(path: Path, size: int, advance: Callable[[int], object], stop: threading.Event) -> str:
    digest = hashlib.sha256()
    chunk = memoryview(bytearray(CHUNK_BYTES))
    try:
        with path.open("rb", buffering=0) as file:
            before = os.fstat(file.fileno())
            with contextlib.suppress(AttributeError, OSError):
                # The kernel reads further ahead, so the disk works while the hash does.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            while not stop.is_set() and (count := file.readinto(chunk)):
                digest.update(chunk[:count])
                advance(count)
            after = path.stat()
            unchanged = file.tell() == size and before.st_mtime_ns == after.st_mtime_ns
    except OSError as error:
        raise FingerprintError(f"cannot read {path}: {error.strerror}") from None
    if not (unchanged and os.path.samestat(before, after)):
        raise FingerprintError(f"{path} changed while it was read; wait for its writer to finish")
    return digest.hexdigest()


@contextlib.contextmanager
def _progress(total: int, shown: bool) -> Iterator[Callable[[int], object]]:
    if not shown:
        yield lambda count: None
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(total=total, desc="fingerprint", unit="B", unit_scale=True) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance
