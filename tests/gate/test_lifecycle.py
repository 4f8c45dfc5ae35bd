import asyncio
import contextlib
import http.client
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from aiohttp import web

from devcluster.setup.programs import program
from kvseal.cli import COMMANDS
from kvseal.gate.ports.connection import Connection
from kvseal.gate.ports.pool import Pool
from tests.gate.family import family
from tests.gate.rig import ACME, CHAT, HELLO, finish, started, unstarted
from tests.support.processes import eventually, running

pytestmark = pytest.mark.engine

# Every command imports argparse. This one never ends, and swallows what is raised in it.
# Its naps are short: Python handles a signal that comes as a sleep begins only when that ends.
STUCK_IMPORT = """
import contextlib, time
print("importing", flush=True)
while True:
    with contextlib.suppress(BaseException):
        time.sleep(0.05)
"""


@pytest.mark.parametrize("name", COMMANDS)
def test_a_containers_first_process_ends_on_sigterm_while_it_is_still_importing(tmp_path, name):
    (tmp_path / "argparse.py").write_text(STUCK_IMPORT)
    as_pid_1 = [program("bwrap"), "--dev-bind", "/", "/", "--unshare-pid", "--as-pid-1"]
    command, log = [*as_pid_1, Path(sys.executable).with_name("kvseal"), name], tmp_path / "log"
    with running(command, log, os.environ | {"PYTHONPATH": str(tmp_path)}) as container:
        eventually(lambda: "importing" in log.read_text(), interval=0.02)
        os.kill(family(container.pid)[-1], signal.SIGTERM)
        assert container.wait(20) == 128 + signal.SIGTERM


def test_sigterm_lets_a_stream_finish_and_only_then_releases_the_engine(own_gate):
    release = own_gate.engine.hold_streams()
    hook = own_gate.send_admin("/drained")
    with contextlib.closing(own_gate.send()) as connection:
        stream = connection.getresponse()
        own_gate.process.terminate()
        eventually(lambda: own_gate.admin("/readyz").body == b"the gate is draining\n")
        eventually(lambda: own_gate.ask(key=None).error["code"] == "draining")
        assert own_gate.ask().headers["Connection"] == "close"
        assert not select.select([hook.sock], [], [], 0)[0]
        release.set()
        assert stream.read() == b"data: first\n\ndata: [DONE]\n\n"
    assert finish(hook).status == 200
    assert own_gate.process.wait(20) == 0


def test_a_request_that_arrives_just_after_sigterm_is_served():
    with started(limits={"drain.LATECOMER_SECONDS": 3600}) as gate:
        gate.process.terminate()
        eventually(lambda: "draining" in gate.log_text())
        assert (gate.admin("/readyz").status, gate.ask().status) == (503, 200)


def test_a_draining_gate_closes_an_idle_connection_and_leaves_a_busy_one(own_gate):
    with contextlib.closing(own_gate.send()) as idle, contextlib.closing(own_gate.send()) as busy:
        assert idle.getresponse().read() == busy.getresponse().read()
        release = own_gate.engine.hold_streams()
        headers = {"Authorization": f"Bearer {ACME}", "Content-Type": "application/json"}
        busy.request("POST", CHAT, json.dumps(HELLO), headers)
        stream = busy.getresponse()
        own_gate.process.terminate()
        assert idle.sock.recv(1) == b""
        release.set()
        assert stream.read() == b"data: first\n\ndata: [DONE]\n\n"


@pytest.mark.parametrize(("size", "closed"), [(1, True), (2**23, False)])
def test_a_connection_is_not_idle_while_the_end_of_its_reply_is_unsent(size, closed):
    async def is_closed(ours):
        answered = asyncio.get_running_loop().create_future()

        async def answer(request):
            request.transport.set_write_buffer_limits(2 * size + 2**16)
            asyncio.current_task().add_done_callback(answered.set_result)
            return web.Response(body=bytes(size))

        pool = Pool(1)
        pool.add(connection := Connection(web.Server(answer), pool, ours), "here")
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_accepted_socket(lambda: connection, ours)
        await answered
        pool.close_idle()
        try:
            return transport.is_closing()
        finally:
            transport.abort()

    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(b"GET / HTTP/1.1\r\nHost: gate\r\n\r\n")
        assert asyncio.run(is_closed(ours)) == closed


def test_a_slow_reader_gets_the_end_of_its_reply_before_the_gate_exits(own_gate):
    size = 12 * 2**20
    own_gate.engine.answer = lambda exchange: exchange.reply(200, b"x" * size)
    with contextlib.closing(own_gate.send()) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        response = connection.getresponse()
        own_gate.process.terminate()
        eventually(lambda: own_gate.ask(key=None).error["code"] == "draining")
        while chunk := response.read(2**15):
            size -= len(chunk)
            time.sleep(0.002)
    assert size == 0


def test_requests_that_outlast_the_drain_timeout_are_aborted():
    with started("--drain-timeout", "0.2") as gate:
        gate.engine.answer = lambda exchange: exchange.wait_for_hangup()
        connection = gate.send()
        eventually(lambda: gate.engine.received)
        gate.process.terminate()
        assert gate.process.wait(20) == 0
        assert gate.engine.hung_up.wait(20)
        with pytest.raises(http.client.RemoteDisconnected):
            finish(connection)


def failure_of(rig):
    command = [*rig.command, *rig.identity]
    result = subprocess.run(command, env=rig.env, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


def test_a_gate_with_no_folder_of_keys_does_not_start():
    with unstarted() as rig:
        rig.keys.rename(rig.folder / "elsewhere")
        assert failure_of(rig).startswith(f"kvseal: cannot read the folder of API keys {rig.keys}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tenant-header X-Team", "--tenant-header needs --gateway-keys"),
        ("--tenant-header X-Team --gateway-keys /dev/null", "it holds no gateway key"),
        ("--jwt-issuer i --jwks-url https://issuer.invalid", "needs --jwt-audience"),
        ("--jwt-issuer i --jwt-audience a --jwks-url http://issuer.invalid", "https://"),
        ("--api-keys keys --user-claim sub", "--user-claim means nothing without --jwt-issuer"),
    ],
)
def test_an_identity_that_is_half_set_up_stops_the_gate(flags, cause):
    with unstarted() as rig:
        rig.identity = flags.split()
        assert cause in failure_of(rig)


def test_an_admin_token_that_could_be_guessed_stops_the_gate():
    with unstarted() as rig:
        rig.env["KVSEAL_ADMIN_TOKEN"] = "admin"
        assert "KVSEAL_ADMIN_TOKEN needs 16 characters" in failure_of(rig)


def test_a_port_that_is_taken_is_named():
    with unstarted() as rig, socket.create_server(("127.0.0.1", rig.admin_port)):
        assert failure_of(rig).endswith(f"127.0.0.1:{rig.admin_port}: Address already in use")
