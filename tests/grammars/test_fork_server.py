import asyncio
import ctypes
import os
import signal
import socket
import time
from pathlib import Path

import pytest

from kvseal.engines.grammars.fork_server import (
    Allowance,
    Cap,
    ForkServer,
    Killed,
    ServerGone,
    limit,
)
from tests.support.processes import eventually

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

CAP = Cap(cpu_seconds=0.3, memory_bytes=64 << 20)
# Each job is past the cap, and yet harmless if the cap is missing.
TOO_MUCH_MEMORY = 4 * CAP.memory_bytes
warmed = []


def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


def swallow_bad_alloc():
    """As an engine does, which takes it for a grammar that one library cannot parse."""
    new_or_null = ctypes.CDLL("libstdc++.so.6")["_ZnwmRKSt9nothrow_t"]
    new_or_null(ctypes.c_size_t(TOO_MUCH_MEMORY), None)


def with_more_time():
    limit(Cap(60, CAP.memory_bytes))
    spin(2 * CAP.cpu_seconds)


def on_an_allowance(*spells):
    allowance = Allowance(3 * CAP.cpu_seconds)
    for caps in spells:
        with allowance:
            spin(caps * CAP.cpu_seconds)


def hang(note):
    Path(note).write_text(str(os.getpid()))
    time.sleep(120)


JOBS = {
    "echo": lambda text: [text, len(warmed)],
    "leave a trace": lambda: warmed.append("trace"),
    "spin": lambda: spin(3 * CAP.cpu_seconds),
    "wait": lambda: time.sleep(2 * CAP.cpu_seconds),
    "allocate": lambda: len(bytearray(TOO_MUCH_MEMORY)),
    "swallow bad_alloc": swallow_bad_alloc,
    "crash": lambda: signal.raise_signal(signal.SIGSEGV),
    "with more time": with_more_time,
    "on an allowance": lambda: on_an_allowance(1, 1),
    "past an allowance": lambda: on_an_allowance(2, 2),
    "spin after an allowance": lambda: (on_an_allowance(0), spin(2 * CAP.cpu_seconds)),
    "hang": hang,
}


def start():
    return ForkServer(lambda: warmed.append("once"), lambda job: JOBS[job[0]](*job[1:]), CAP)


@pytest.fixture
def server():
    yield (made := start())
    made.close()
    os.waitpid(made.pid, 0)


@pytest.mark.parametrize(
    "job",
    [
        "spin",
        "allocate",
        "swallow bad_alloc",
        "crash",
        "past an allowance",
        "spin after an allowance",
    ],
)
async def test_a_job_that_passes_a_cap_or_crashes_costs_only_itself(server, job):
    with pytest.raises(Killed):
        await server.run([job])
    assert await server.run(["echo", "hi"]) == ["hi", 1]


@pytest.mark.parametrize("job", ["wait", "with more time", "on an allowance"])
async def test_waiting_uses_none_of_the_cap_and_a_later_stage_has_its_own(server, job):
    assert await server.run([job]) is None


async def test_each_child_starts_from_the_warm_server_and_leaves_nothing_in_it(server):
    await server.run(["leave a trace"])
    assert await server.run(["echo", text := "é\n" * 500_000]) == [text, 1]


async def test_a_child_is_killed_when_its_job_is_cancelled(server, tmp_path):
    job = asyncio.ensure_future(server.run(["hang", str(note := tmp_path / "pid")]))
    pid = await asyncio.to_thread(eventually, note.read_text)
    job.cancel()
    await asyncio.to_thread(eventually, lambda: not Path("/proc", pid).exists())


def test_the_server_holds_none_of_the_engines_sockets_open():
    ours, theirs = socket.socketpair()
    server = start()
    with ours:
        theirs.close()
        ours.settimeout(30)
        try:
            assert ours.recv(1) == b""
        finally:
            server.close()
            os.kill(server.pid, signal.SIGKILL)
            os.waitpid(server.pid, 0)


def test_a_server_that_has_ended_is_not_taken_for_a_bad_grammar(server):
    os.kill(server.pid, signal.SIGKILL)
    os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
    with pytest.raises(ServerGone):
        asyncio.run(server.run(["echo", "hi"]))
