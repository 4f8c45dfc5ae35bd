"""The faults that a tenant can cause with requests alone. The rogues are no part of the traffic.

Each returns once it has been refused as it should be, or else raises.
"""

import contextlib
import http.client
import json
import resource
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tests.operator.space import SID
from tests.soak import processes
from tests.soak.outages import PATIENCE, insist, patiently
from tests.soak.traffic import headers_of

# What each process of an engine may allocate. SGLang's scheduler needs two thirds of that.
ENGINE_BYTES = 4 << 30
GATE_DESCRIPTORS = 1024
# More for each of the two gates than it has descriptors.
FLOOD = 2400
ASK = {"model": "chat", "prompt": "red green", "max_tokens": 1}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: chat\r\n"
PLAIN_SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 2}
EXPLOSIVE_SCHEMAS = (
    {"type": "array", "minItems": 100_000_000},
    {"type": "string", "pattern": "(" * 30_000 + "a" + ")" * 30_000},
)


class Abuse:
    """Each takes a source of chance that is its own."""

    def __init__(self, space, address, faults, seen):
        self._space, self._address, self._faults, self._seen = space, address, faults, seen
        self._rogue, self._doomed = seen.rogues

    def send_explosive_grammars(self, _chance):
        def status(schema):
            wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
            return self._status(response_format=wanted)

        # Without the cap, a regression would take the machine and not only the engine.
        running = processes.containers(self._space.cluster)
        engines = [pid for (_, container), pid in running.items() if container == "engine"]
        assert {resource.prlimit(one, resource.RLIMIT_DATA)[1] for one in engines} == {ENGINE_BYTES}
        assert status(PLAIN_SCHEMA) == 200
        assert [status(schema) for schema in EXPLOSIVE_SCHEMAS] == [400, 400]

    def ask_for_too_many_sequences(self, _chance):
        assert self._status(prompt=["red"] * 2, n=2) == 200
        assert [self._status(prompt=["red"] * 1000, n=n) for n in (5, 16384)] == [400, 400]

    def flood_with_connections(self, _chance):
        """A third say nothing, a third stop in their headers, and a third idle after a request."""
        shed = self._seen.total("kvseal_gate_connections_shed_total")
        with contextlib.ExitStack() as flood:
            for _ in range(FLOOD // 3):
                flood.enter_context(socket.create_connection(self._address))
                flood.enter_context(socket.create_connection(self._address)).sendall(HEAD)
                flood.enter_context(self._admitted(self._rogue))
            begun = len(self._seen.requests)
            patiently(lambda: sum(r.cached is not None for r in self._seen.requests[begun:]) >= 20)
            patiently(lambda: self._seen.total("kvseal_gate_connections_shed_total") > shed)

    def leave_second_headers_unfinished(self, _chance):
        padding = b"".join(b"X-%d: %s\r\n" % (n, b"x" * 16_000) for n in range(120))
        for _ in range(20):
            # The gate hangs up on what it has not read, so its refusal may be lost in the reset.
            with self._admitted(self._rogue) as connection, contextlib.suppress(ConnectionError):
                connection.sock.sendall(HEAD + padding)
                assert connection.sock.recv(12) in (b"HTTP/1.1 431", b"")

    def revoke_key_during_upload(self, chance):
        old, self._doomed = self._doomed, replace(self._doomed, key=chance.randbytes(16).hex())
        self._seen.rogues.append(self._doomed)

        def revoke():
            self._space.put_secret("many", {old.name: self._doomed.key})
            # A node refreshes the mounts of a pod that changes.
            touched = {"metadata": {"annotations": {"soak/touched": str(time.time())}}}
            for pod in self._space.pods():
                self._space.patch("Pod", pod["metadata"]["name"], touched)

        def body():
            """Blanks, at twice the least speed, until the gate answers."""
            yield json.dumps(ASK).encode()
            for second in range(PATIENCE):
                if _has_answered(connection.sock):
                    assert revoking, "the upload was refused while its key was good"
                    return
                yield b" " * 16384
                if second == 1:
                    # It may have to wait for the API server, and the upload must not stall.
                    revoking.append(beside.submit(insist, revoke))

        revoking = []
        with self._admitted(old) as connection, ThreadPoolExecutor(1) as beside:
            connection.request("POST", "/v1/completions", body(), headers_of(old))
            assert connection.getresponse().status == 401

    def block_tenant_mid_stream(self, chance):
        """A stream lasts only seconds, so a block can fall between two. It is then made again."""

        def strike():
            with ThreadPoolExecutor(1) as beside:
                streaming = beside.submit(self._stream_until_stopped)
                self._block(True)
                # Another tenant's, which must end well whatever the rogue has open.
                self._faults.purge_tenant(chance)
                was_cut = streaming.result()
            self._block(False)
            return was_cut

        assert any(strike() for _ in range(10)), "ten blocks ended no stream"

    def _stream_until_stopped(self):
        """Return whether the gate cut a stream, and did not only refuse the next."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            with self._connection() as connection:
                reply = _post(connection, self._rogue, max_tokens=480, stream=True, ignore_eos=True)
                if reply.status == 403:
                    return False
                assert reply.status == 200, reply.read()
                try:
                    reply.read()
                except (http.client.IncompleteRead, ConnectionError):
                    return True
        raise TimeoutError("the blocked tenant is still served")

    def _block(self, blocked):
        insist(lambda: self._space.edit(tenants={self._rogue.name: {"blocked": blocked}}))

        def is_in_force():
            sid = self._space.get(SID)
            status = sid["status"]
            assert status["observedGeneration"] == sid["metadata"]["generation"]
            return status["cache"]["confirmed"]

        patiently(is_in_force)

    def _status(self, **ask):
        with self._connection() as connection:
            return _post(connection, self._rogue, **ask).status

    def _connection(self):
        return contextlib.closing(http.client.HTTPConnection(*self._address, timeout=180))

    @contextlib.contextmanager
    def _admitted(self, tenant):
        """A connection on which one request has been served."""
        with self._connection() as connection:
            connection.request("GET", "/v1/models", headers=headers_of(tenant))
            with connection.getresponse() as reply:
                assert (reply.status, bool(reply.read())) == (200, True)
            yield connection


def _post(connection, tenant, **ask):
    connection.request("POST", "/v1/completions", json.dumps(ASK | ask), headers_of(tenant))
    return connection.getresponse()


def _has_answered(sock):
    """Waits a second for it."""
    waiting = select.poll()
    waiting.register(sock, select.POLLIN)
    return bool(waiting.poll(1000))
