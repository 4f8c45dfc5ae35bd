"""The real `kvseal gate`, in a process of its own, in front of the stand-in."""

import contextlib
import http.client
import json
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from kvseal import Boundary, Keyring
from kvseal.core.keyring import Key
from kvseal.core.policy import Policy
from kvseal.core.salt import Salt
from tests.gate.stand_in import StandIn
from tests.support.processes import eventually, free_port, running

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"model": "smol", "messages": [{"role": "user", "content": "hello"}]}
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: HELLO,
    COMPLETIONS: {"prompt": "hello"},
    RESPONSES: {"input": HELLO["messages"]},
    MESSAGES: HELLO | {"max_tokens": 8},
    "/v1/embeddings": {"input": ["hello"]},
    "/v1/score": {"queries": "hello", "documents": ["hi"]},
    "/v1/rerank": {"query": "hello", "documents": ["hi"]},
}
ACME, ZEPHYR = "sk-Aq81vN3xT0pL4dHe6", "sk-Zr57mK2bW9cU3jYs8"
# The start of a request's head, and a whole request, as they are on the wire.
POSTED = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: gate\r\nX-Api-Key: {ACME}\r\n".encode()
POSTED += b"Content-Type: application/json\r\n"
WHOLE = POSTED + b'Content-Length: 14\r\n\r\n{"prompt":"x"}'
# An epoch that no opening has seen the end of. The share that have is the time over the epoch, so
# with a mere 2**40 one pair of prompts in 300 would be in two buckets.
ONE_BUCKET = 2**60
# Fixed, so that each opening has the same phase in every run.
FIRST_RING = Keyring(identity=bytes(range(32)), current=Key.generate())
STAMPS = {
    "model": "smol",
    "weights": "a" * 64,
    "tokenizer": "b" * 64,
    "revision": "0123456789abcdef",
    "region": "lon1",
    "zone": "lon1-a",
}


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def error(self):
        return json.loads(self.body)["error"]


# Unless a test says otherwise, so that none waits on the gate's own pace.
BRISK = {
    "server.WATCH_SECONDS": 0.1,
    "drain.LATECOMER_SECONDS": 0.1,
    "usage.log.PAUSE_SECONDS": 0.02,
}
# The command, with some constants changed: a test cannot wait minutes, or fill gigabytes.
WITH_LIMITS = """
import importlib, sys, kvseal.cli
for name, value in {!r}.items():
    module, _, constant = name.rpartition(".")
    module = importlib.import_module("kvseal.gate." + module)
    getattr(module, constant)
    setattr(module, constant, value)
sys.exit(kvseal.cli.main())
"""


class Client:
    """The ports and the log of a gate, however it is started."""

    def __init__(self, log):
        self.host, self.tls, self.log = "127.0.0.1", None, log
        self.port, self.admin_port = free_port(), free_port()

    def status(self):
        return json.loads(self.admin("/status").body)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.admin("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(one.value for one in samples if (one.name, one.labels) == (name, labels))

    def send(self, body=HELLO, *, path=CHAT, method="POST", key=ACME, headers=()):
        """Return the open connection. `headers` are pairs, so that one can be repeated."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        given = {name for name, _ in headers}
        usual = {"Content-Type": "application/json", "Content-Length": len(data)}
        if key is not None:
            usual["Authorization"] = f"Bearer {key}"
        if "Transfer-Encoding" in given:
            del usual["Content-Length"]
        connection = http.client.HTTPConnection(self.host, self.port, timeout=30)
        if self.tls:
            connection = http.client.HTTPSConnection(self.host, self.port, context=self.tls)
        connection.putrequest(method, path)
        for name, value in [*headers, *(pair for pair in usual.items() if pair[0] not in given)]:
            connection.putheader(name, value)
        connection.endheaders(data)
        return connection

    def begin_upload(self, body=HELLO, *, headers=(), **kwargs):
        """Once the gate has let a request in, return what sends its body and gets the reply."""
        data = json.dumps(body).encode()
        headers = [*headers, ("Content-Length", len(data)), ("Expect", "100-continue")]
        connection = self.send(b"", headers=headers, **kwargs)
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")

        def send_the_rest():
            connection.send(data)
            return finish(connection)

        return send_the_rest

    def connect(self, sent=b"", port=None, source="127.0.0.1"):
        """A bare socket, which has sent these bytes."""
        sock = socket.create_connection((self.host, port or self.port), 30, (source, 0))
        sock.sendall(sent)
        return sock

    def ask(self, *args, **kwargs):
        return finish(self.send(*args, **kwargs))

    def send_admin(self, path):
        connection = http.client.HTTPConnection("127.0.0.1", self.admin_port, timeout=30)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.request("GET", path)
            on_failure.pop_all()
        return connection

    def admin(self, path):
        return finish(self.send_admin(path))

    def access_lines(self, request_id):
        whole = self.log_text().split("\n")[:-1]  # the last may be half written
        return [json.loads(line) for line in whole if line.startswith("{") and request_id in line]

    def log_text(self):
        return self.log.read_text()


class Rig(Client):
    def __init__(self, folder):
        super().__init__(folder / "gate.log")
        self.folder, self.replica_port = folder, free_port()
        self.keys = folder / "keys"
        self.keys.mkdir()
        (self.keys / "acme").write_text(ACME)
        (self.keys / "zephyr").write_text(ZEPHYR)
        self.ring = FIRST_RING
        self.ring.save(folder / "keyring")
        self.set_policy()
        self.command = [
            *(Path(sys.executable).with_name("kvseal"), "gate", "--host", "127.0.0.1"),
            *("--port", str(self.port), "--admin-port", str(self.admin_port)),
            *("--replica-port", str(self.replica_port)),
            *("--engine-socket", folder / "engine.sock"),
        ]
        self.identity = ["--api-keys", self.keys]
        self.env = os.environ | {
            "KVSEAL_MODEL": STAMPS["model"],
            "KVSEAL_WEIGHTS_SHA256": STAMPS["weights"],
            "KVSEAL_TOKENIZER_SHA256": STAMPS["tokenizer"],
            "KVSEAL_REVISION": STAMPS["revision"],
            "KVSEAL_REGION": STAMPS["region"],
            "KVSEAL_ZONE": STAMPS["zone"],
            "KVSEAL_STORE_PREFIX": "test",
            "KVSEAL_KEYRING": str(folder / "keyring"),
            "KVSEAL_POLICY": str(folder / "policy"),
        }

    def set_policy(self, **settings):
        (self.folder / "draft").write_bytes(Policy(**{"epoch": ONE_BUCKET} | settings).dumps())
        (self.folder / "draft").replace(self.folder / "policy")

    def replace_ring(self):
        self.ring = Keyring.generate()
        self.ring.save(self.folder / "keyring")

    def salt(self, *args, **kwargs):
        """The salt that the engine gets for a request, verified as the engine would."""
        assert self.ask(*args, **kwargs).status == 200
        signed = self.engine.received[-1].body["cache_salt"]
        return Salt.verify(signed, self.ring, STAMPS["revision"])

    def digest(self, tenant, **narrowing):
        return Boundary(tenant=tenant, **STAMPS, **narrowing).digest(self.ring)


def finish(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


@contextlib.contextmanager
def unstarted():
    # Not tmp_path: a socket's path must be short.
    with tempfile.TemporaryDirectory() as folder:
        yield Rig(Path(folder))


@contextlib.contextmanager
def started(
    *arguments,
    identity=None,
    limits=None,
    env=None,
    replica_of=None,
    under=(),
    adapters=(),
    schema=None,
):
    with unstarted() as rig:
        rig.env |= {"KVSEAL_POD_IP": "127.0.0.1"} | (env or {})
        if replica_of:
            rig.env["KVSEAL_KEYRING"] = replica_of.env["KVSEAL_KEYRING"]
            rig.ring, rig.tls = replica_of.ring, replica_of.tls
        rig.command[:1] = [*under, sys.executable, "-c", WITH_LIMITS.format(BRISK | (limits or {}))]
        rig.identity = identity or rig.identity
        rig.engine = StandIn(rig.folder / "engine.sock", adapters=adapters, schema=schema)
        try:
            with running(
                [*rig.command, *rig.identity, *arguments], rig.log, rig.env
            ) as rig.process:
                eventually(lambda: rig.admin("/readyz").status == 200, interval=0.05)
                yield rig
        finally:
            rig.engine.stop()
