"""Starting servers for a test, and waiting for them."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import time
from collections import deque

# Far more than a test and its fixtures wait on, and far fewer than a process may have open.
MOST_RESERVED = 128
_reserved = deque()


@atexit.register
def _release_ports():
    while _reserved:
        _reserved.pop().close()


def free_port():
    """It stays bound, so the kernel gives it to no other test, and a server can still take it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _reserved.append(holder)
    if len(_reserved) > MOST_RESERVED:
        _reserved.popleft().close()
    return holder.getsockname()[1]


def eventually(check, timeout=30, interval=0.1):
    """Return the first truthy result of `check`. An AssertionError or OSError means not yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := check():
                return result
            failure = None
        except (AssertionError, OSError) as error:
            failure = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {timeout} s") from failure
        time.sleep(interval)


def listening(port):
    with socket.create_connection(("127.0.0.1", port), timeout=1):
        return True


@contextlib.contextmanager
def running(command, log, env=None):
    """Run a command, with its output in `log`, and end it and its children afterwards."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
