"""Keeps what an engine compiled as it started on a shared volume, for its revision's next pods.

It is code, and nothing that can write to that volume is trusted. So it is sealed under the keyring,
for one revision, and holds only files from before the first request. Any fault is only a miss.

    version (1) | nonce (12) | a tar file, under AES-256-GCM | tag (16)

    key  = hash(derive(current secret, "compiled"), revision, image digest)
    name = hex(hash(derive(current secret, "compiled-name"), revision, image digest)[:16])

The tar file's paths are under the home folder. Nothing is unpacked until the tag has been checked.
"""

import contextlib
import logging
import os
import secrets
import shutil
import stat
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from kvseal.core.encoding import keyed_hash
from kvseal.core.errors import ConfigError
from kvseal.core.keyring import derive
from kvseal.core.pod import Pod
from kvseal.engines.launch import bootstrap
from kvseal.engines.launch.caches import BYTECODE

log = logging.getLogger(__name__)

VARIABLE = "KVSEAL_COMPILED"
# Under the home folder.
FOLDERS = (BYTECODE, ".cache/vllm", ".cache/sglang", ".cache/flashinfer", ".triton", ".tilelang")
VERSION, NONCE_BYTES, TAG_BYTES = b"\1", 12, 16
SUFFIX = ".compiled"
CHUNK_BYTES, MOST_BYTES = 1 << 20, 8 << 30
UNUSED_SECONDS = 7 * 24 * 3600

Write = Callable[[bytes], object]
_missed: list["Archive"] = []


def restore(pod: Pod) -> None:
    """Call it before the engine is imported. It leaves a home alone that has been used before."""
    home, folder = Path.home(), os.environ.get(VARIABLE)
    if folder and not any((home / one).exists() for one in FOLDERS):
        # The pod says so by itself if it has no keyring.
        with contextlib.suppress(ConfigError):
            if not (archive := Archive(Path(folder), home, pod)).unpack():
                _missed.append(archive)


def keep() -> None:
    """Call it just before the first request is admitted. It only lists the files, and goes on."""
    while _missed:
        archive = _missed.pop()
        files = dict(archive.files())
        threading.Thread(target=archive.pack, args=[files], name="kvseal-keep", daemon=True).start()


class Archive:
    def __init__(self, folder: Path, home: Path, pod: Pod) -> None:
        ring, self._home = pod.ring(), home
        made_by = pod.provenance.revision, os.environ.get("KVSEAL_IMAGE_DIGEST", "")
        # Under the current key, so that whoever has an older keyring cannot forge one.
        self._key = keyed_hash(derive(ring.current.secret, "compiled"), *made_by)
        name = keyed_hash(derive(ring.current.secret, "compiled-name"), *made_by)[:16].hex()
        self.path = folder / f"{name}{SUFFIX}"

    def unpack(self) -> bool:
        try:
            with _plain_file(self.path) as sealed, tempfile.TemporaryFile() as plain:
                size = os.fstat(sealed.fileno()).st_size
                # First with no writing, or a forgery could fill the pod's disk.
                for write in (len, plain.write):
                    self._open(sealed, size, write)
                plain.seek(0)
                with tarfile.open(fileobj=plain) as tar:
                    tar.extractall(self._home, filter="data")
        except FileNotFoundError:
            return False
        except (OSError, InvalidTag, tarfile.TarError) as error:
            log.warning("compiles afresh, as %s could not be used: %r", self.path, error)
            for folder in FOLDERS:
                shutil.rmtree(self._home / folder, ignore_errors=True)
            return False
        with contextlib.suppress(OSError):
            os.utime(self.path)
        log.info("took what an earlier pod compiled from %s", self.path)
        return True

    def files(self) -> Iterator[tuple[Path, int]]:
        """Each plain file, and when it was last written.

        kvseal's own bytecode is left out, since a revision outlasts an upgrade of kvseal.
        """
        for top in FOLDERS:
            for folder, _, names in os.walk(self._home / top):
                for path in map(Path(folder).joinpath, names):
                    with contextlib.suppress(OSError):
                        is_plain = path.is_file() and not path.is_symlink()
                        if is_plain and bootstrap.FOLDER not in path.parts:
                            yield path, path.stat().st_mtime_ns

    def pack(self, files: dict[Path, int]) -> None:
        """Leave out each file that has been written since it was listed."""
        draft = self.path.with_name(f"draft-{secrets.token_hex(8)}{SUFFIX}")
        try:
            self._drop_unused()
            with tempfile.TemporaryFile() as plain, draft.open("xb") as sealed:
                with tarfile.open(fileobj=plain, mode="w") as tar:
                    for path, written in files.items():
                        self._add(tar, path, written)
                self._seal(plain, sealed)
            draft.replace(self.path)
            log.info("kept what was compiled in %s", self.path)
        except OSError as error:
            log.warning("could not keep what was compiled in %s: %s", self.path.parent, error)
            with contextlib.suppress(OSError):
                draft.unlink()

    def _add(self, tar: tarfile.TarFile, path: Path, written: int) -> None:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            if os.fstat(file.fileno()).st_mtime_ns == written:
                tar.addfile(tar.gettarinfo(None, str(path.relative_to(self._home)), file), file)
                if os.fstat(file.fileno()).st_mtime_ns != written:
                    raise OSError(f"{path} changed while it was read")

    def _seal(self, plain: IO[bytes], sealed: IO[bytes]) -> None:
        nonce = secrets.token_bytes(NONCE_BYTES)
        sealing = Cipher(algorithms.AES(self._key), modes.GCM(nonce)).encryptor()
        sealed.write(VERSION + nonce)
        size = plain.tell()
        plain.seek(0)
        _pass(plain, size, sealing, sealed.write)
        sealed.write(sealing.finalize() + sealing.tag)

    def _open(self, sealed: IO[bytes], size: int, write_unverified: Write) -> None:
        """Raises InvalidTag unless what it has written is what was sealed."""
        sealed.seek(0)
        version, nonce = sealed.read(1), sealed.read(NONCE_BYTES)
        size -= 1 + NONCE_BYTES + TAG_BYTES
        if version != VERSION or len(nonce) < NONCE_BYTES or size < 0:
            raise InvalidTag
        opening = Cipher(algorithms.AES(self._key), modes.GCM(nonce)).decryptor()
        _pass(sealed, size, opening, write_unverified)
        opening.finalize_with_tag(sealed.read(TAG_BYTES).ljust(TAG_BYTES))

    def _drop_unused(self) -> None:
        for path in self.path.parent.glob(f"*{SUFFIX}"):
            with contextlib.suppress(OSError):
                if time.time() - path.lstat().st_mtime > UNUSED_SECONDS:
                    path.unlink()


def _plain_file(path: Path) -> IO[bytes]:
    """Opening a pipe in its place would never return."""
    file = os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb")
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError("it is not a plain file")
    return file


def _pass(source: IO[bytes], size: int, cipher: CipherContext, write: Write) -> None:
    if size > MOST_BYTES:
        raise OSError(f"it is over {MOST_BYTES >> 30} GiB")
    for done in range(0, size, CHUNK_BYTES):
        write(cipher.update(source.read(min(size - done, CHUNK_BYTES))))
