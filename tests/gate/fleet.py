"""Real gates that route among themselves, each in front of a stand-in engine."""

import contextlib
import itertools
import json
import socketserver
import threading
from dataclasses import dataclass, field

from kvseal.gate.replica_tls import ReplicaTls
from kvseal.gate.replicas import name_of
from kvseal.gate.routing.placement import conversation_key, ranking
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.screened import screen
from tests.gate.rig import CHAT, HELLO, started
from tests.support.processes import eventually, free_port

# So that a loaded machine makes no sibling look dead.
PATIENT = {"limits.OFFER_SECONDS": 60, "server.WATCH_SECONDS": 0.25}
_fresh = itertools.count()


def chat(opening, *later, **fields):
    texts = zip(itertools.cycle(["user", "assistant"]), [opening, *later])
    return HELLO | {"messages": [{"role": r, "content": text} for r, text in texts]} | fields


@dataclass
class Fleet:
    ports: list[int]
    """The replicas' ports that every gate is told of, whether or not anything listens there."""
    gates: list = field(default_factory=list)

    @contextlib.contextmanager
    def joined(self, *arguments, limits=PATIENT, **kwargs):
        """One more gate, on the first port that is free. Others may not have heard of it yet."""
        port = self.free_port()
        flags = ["--replica-port", port, "--siblings", *(f"127.0.0.1:{p}" for p in self.ports)]
        first = self.gates[0] if self.gates else None
        with started(*flags, *arguments, replica_of=first, limits=limits, **kwargs) as gate:
            gate.replica_port = port
            self.gates.append(gate)
            try:
                yield gate
            finally:
                self.gates.remove(gate)

    def free_port(self):
        return next(p for p in self.ports if p not in [gate.replica_port for gate in self.gates])

    def settle(self, gates=None, siblings=None):
        gates = gates or self.gates
        siblings = len(gates) - 1 if siblings is None else siblings
        for gate in gates:
            eventually(lambda gate=gate: gate.metric("kvseal_gate_siblings") == siblings)

    def reset(self):
        for gate in self.gates:
            gate.engine.reset()
            gate.set_policy()
        self.settle()
        self.hear_of(0)

    def hear_of(self, requests):
        """Wait until every gate knows that the fleet has so many in flight."""
        mean = requests / len(self.gates)
        for gate in self.gates:
            eventually(lambda gate=gate: gate.metric("kvseal_gate_mean_load") == mean)

    def total(self, metric, **labels):
        return sum(gate.metric(metric, **labels) for gate in self.gates)

    def counts(self):
        return [len(gate.engine.received) for gate in self.gates]

    def server_of(self, entry, body, **kwargs):
        """The number of the one gate whose engine gets a request."""
        before = self.counts()
        assert entry.ask(body, **kwargs).status == 200
        moved = [now - then for now, then in zip(self.counts(), before, strict=True)]
        assert sum(moved) == 1
        return moved.index(1)

    def at_home_on(self, *first, **fields):
        """A new chat of acme's whose ranking starts with these gates, or ports."""
        ports = [getattr(one, "replica_port", one) for one in first]
        names = [name_of("127.0.0.1", port) for port in self.ports]
        ring, digest = self.gates[0].ring, self.gates[0].digest("acme")
        while True:
            body = chat(f"opening {next(_fresh)}", **fields)
            opening = screen(ROUTES["vllm"].served[CHAT], json.dumps(body).encode()).opening
            ranked = ranking(conversation_key(ring, digest, opening), names)
            if ranked[: len(ports)] == [name_of("127.0.0.1", port) for port in ports]:
                return body


@contextlib.contextmanager
def fleet_of(size, spare=1):
    fleet = Fleet([free_port() for _ in range(size + spare)])
    with contextlib.ExitStack() as stack:
        for _ in range(size):
            stack.enter_context(fleet.joined())
        fleet.settle()
        yield fleet


@contextlib.contextmanager
def scripted_sibling(port, ring, on_offer):
    """Answers heartbeats as a ready replica, and gives each offer's head and stream to a script."""
    tls = ReplicaTls(lambda: ring, "127.0.0.1").server()
    stopped = threading.Event()

    class Sibling(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                contextlib.suppress(OSError),
                tls.wrap_socket(self.request, server_side=True) as secured,
                secured.makefile("rwb", buffering=0) as stream,
            ):
                while (head := read_until(stream, b"\r\n\r\n")) and not stopped.is_set():
                    if head.startswith(b"POST"):
                        return on_offer(head, stream)
                    stream.write(b"HTTP/1.1 200 OK\r\nX-Kvseal-Load: 0\r\n")
                    stream.write(b"Content-Length: 0\r\n\r\n")
            return None

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    with Server(("127.0.0.1", port), Sibling) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield
        finally:
            stopped.set()
            server.shutdown()


def read_until(stream, end):
    """What comes up to `end`, or nothing if the connection closes first."""
    data = b""
    while not data.endswith(end):
        if not (line := stream.readline()):
            return b""
        data += line
    return data
