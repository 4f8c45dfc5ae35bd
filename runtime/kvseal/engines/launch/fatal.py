"""Ends a start, and carries the cause from any of an engine's processes to its last line.

Kubernetes shows a container's last words, and an engine's are a traceback about something else.
"""

import atexit
import contextlib
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from kvseal.core.errors import KvsealError
from kvseal.engines.launch import last_scrub

_FILE = "KVSEAL_FATAL_FILE"
# An engine gives its processes five seconds to go.
PATIENCE_SECONDS = 8


def print_at_exit() -> None:
    """Call it before the engine is imported: exit handlers run in reverse, so this one is last."""
    descriptor, os.environ[_FILE] = tempfile.mkstemp(prefix="kvseal-fatal-")
    os.close(descriptor)
    atexit.register(_print, Path(os.environ[_FILE]))


def record(error: BaseException) -> None:
    """The first error is the cause, and the later ones are its effects."""
    if _FILE in os.environ and not recorded():
        cause = str(error) if isinstance(error, KvsealError) else f"{type(error).__name__}: {error}"
        Path(os.environ[_FILE]).write_text(" ".join(cause.split()), errors="replace")


def interrupt(error: Exception | None) -> None:
    """Stop the server from one of its threads or tasks."""
    if error:
        record(error)
    os.kill(os.getpid(), signal.SIGTERM)


def interrupt_on_sigterm() -> None:
    """For as long as an engine is starting, and so holds nothing of a tenant's."""
    signal.signal(signal.SIGTERM, _interrupt_start)


def leave_within(seconds: float) -> None:
    """End the process by then, whatever it is waiting for."""
    timer = threading.Timer(seconds, _leave)
    timer.daemon = True
    timer.start()


def recorded() -> bool:
    return Path(os.environ[_FILE]).stat().st_size > 0


@contextlib.contextmanager
def recording() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record(error)
        raise


def _interrupt_start(*_: object) -> None:
    # Much of what runs during an import swallows an exception, and no second signal will come.
    leave_within(PATIENCE_SECONDS)
    raise KeyboardInterrupt


def _leave() -> None:
    status = 1
    try:
        if not (status := int(recorded())):
            last_scrub.report()
        _print(Path(os.environ[_FILE]))
    finally:
        os._exit(status)


def _print(file: Path) -> None:
    if cause := file.read_bytes():
        # Past sys.stderr, to which an engine adds a prefix.
        os.write(2, b"kvseal: " + cause + b"\n")
    file.unlink()
