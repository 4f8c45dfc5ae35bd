"""The engine as a child process, in whichever Python environment holds it."""

import asyncio
import contextlib
import ctypes
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from kvseal.core.errors import ConfigError

STOP_SECONDS = 30
PR_SET_PDEATHSIG = 1


def find_python(name: str) -> str:
    """The engine's Python: ours if it is installed beside us, or else that of its command."""
    if not importlib.util.find_spec(name) and (command := shutil.which(name)):
        return str(Path(command).resolve().with_name("python3"))
    return sys.executable


def version(python: str, name: str) -> str:
    script = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"
    try:
        return subprocess.check_output(
            [python, "-c", script, name], text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        raise ConfigError(
            f"{name} is not installed for {python}; install it, "
            "or name a Python that has it with --engine-python"
        ) from None


@contextlib.asynccontextmanager
async def running(
    command: Sequence[str], env: Mapping[str, str]
) -> AsyncIterator[asyncio.subprocess.Process]:
    # In a session of its own, so that a signal to our group leaves it to serve the drain.
    process = await asyncio.create_subprocess_exec(
        *command,
        env=env,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    )
    try:
        yield process
    finally:
        try:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.terminate()  # not yet a kill: it zeroes its blocks as it stops
                await asyncio.wait_for(process.wait(), STOP_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


def _end_with_parent() -> None:
    """Have the kernel stop this process if its parent is killed, so that it frees its GPU."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
