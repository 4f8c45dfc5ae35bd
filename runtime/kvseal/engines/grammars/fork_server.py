"""Runs each job in a child process that is capped in CPU time and memory.

The server is forked from the API process before that has taken a request. So it has the engine's
modules, settings and tokenizer at no cost, and nothing of any tenant's. It runs no job itself.
"""

import asyncio
import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import json
import os
import resource
import signal
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from kvseal.core.errors import KvsealError

# Less than glibc gives any of the engine's threads, so that what fits here fits there.
STACK_BYTES = 1536 << 10


@dataclass(frozen=True)
class Cap:
    cpu_seconds: float
    """Of all the child's threads. Waiting on a loaded machine uses none of it."""
    memory_bytes: int


class Killed(Exception):
    """The child passed a cap, or crashed."""


class ServerGone(KvsealError):
    pass


class ForkServer:
    """Jobs and their answers are JSON. `warm_up` runs in the server, and `work` in a child."""

    def __init__(self, warm_up: Callable[[], None], work: Callable[[Any], Any], cap: Cap) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.pid = os.fork()
        if not self.pid:
            _exit_after(lambda: _serve(theirs, warm_up, work, cap))
        theirs.close()
        self._control.setblocking(False)

    async def run(self, job: object) -> Any:
        """To cancel it is to kill the child."""
        text = json.dumps(job).encode()
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                try:
                    socket.send_fds(self._control, [b"."], [theirs.fileno()])
                except ConnectionError:
                    raise ServerGone("the process that tries grammars has ended") from None
            ours.setblocking(False)
            loop, answer = asyncio.get_running_loop(), bytearray()
            with contextlib.suppress(ConnectionError):
                await loop.sock_sendall(ours, text + b"\n")
                while not answer.endswith(b"\n") and (part := await loop.sock_recv(ours, 1 << 16)):
                    answer += part
        if not answer.endswith(b"\n"):
            raise Killed
        return json.loads(answer)

    def close(self) -> None:
        """The server ends when it finds its socket closed, as it does if this process is killed."""
        self._control.close()


def limit(cap: Cap) -> None:
    """In a child: from now on it may use this much more, and no more."""
    signal.setitimer(signal.ITIMER_PROF, cap.cpu_seconds)
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = in_use + cap.memory_bytes
    resource.setrlimit(
        resource.RLIMIT_DATA, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard)
    )


class Allowance:
    """In a child: CPU time for one kind of work, in all, which does not count towards its cap."""

    def __init__(self, cpu_seconds: float) -> None:
        self._left = cpu_seconds

    def __enter__(self) -> None:
        self._of_the_cap, _ = signal.setitimer(signal.ITIMER_PROF, self._left)

    def __exit__(self, *_: object) -> None:
        self._left, _interval = signal.setitimer(signal.ITIMER_PROF, self._of_the_cap)


def _serve(
    control: socket.socket, warm_up: Callable[[], None], work: Callable[[Any], Any], cap: Cap
) -> None:
    _leave_the_engine(keeping=control.fileno())
    warm_up()
    _make_failures_fatal()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps the children
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        # A fork that fails costs that job alone.
        with socket.socket(fileno=descriptors[0]) as client, contextlib.suppress(OSError):
            if not os.fork():
                control.close()
                _exit_after(lambda: _answer(client, work, cap))


def _leave_the_engine(keeping: int) -> None:
    """Give up its signal handlers, GPUs and sockets, and its log, which must hold no grammar."""
    gc.freeze()
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    os.environ.update(CUDA_VISIBLE_DEVICES="", TOKENIZERS_PARALLELISM="false")
    # Not closed, since objects still hold these numbers, and would use whatever took them next.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(link.name) for link in Path("/proc/self/fd").iterdir()} - {
        keeping,
        null,
    }:
        os.dup2(null, descriptor)


def _make_failures_fatal() -> None:
    # An engine would take C++'s bad_alloc for a syntax error, and go on to try another library.
    set_new_handler = ctypes.CDLL("libstdc++.so.6")["_ZSt15set_new_handlerPFvvE"]
    set_new_handler(ctypes.CDLL(None).abort)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)


def _answer(client: socket.socket, work: Callable[[Any], Any], cap: Cap) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    job = client.makefile("rb").readline()
    _die_with(client)
    limit(cap)

    def answer() -> None:
        text = json.dumps(work(json.loads(job))).encode()
        fcntl.fcntl(client, fcntl.F_SETFL, 0)  # or room to write would be signalled too
        client.sendall(text + b"\n")

    thread = threading.Thread(target=answer)
    thread.start()
    thread.join()


def _die_with(client: socket.socket) -> None:
    """SIGIO ends the child when its client hangs up, whatever native code it is in."""
    fcntl.fcntl(client, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(client, fcntl.F_SETFL, os.O_ASYNC)
    with contextlib.suppress(BlockingIOError):
        client.recv(1, socket.MSG_DONTWAIT)
        os._exit(0)  # it has hung up already


def _exit_after(action: Callable[[], None]) -> NoReturn:
    """A fork must never return into the engine's code, nor run its exit handlers."""
    try:
        action()
    finally:
        os._exit(0)
