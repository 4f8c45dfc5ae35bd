"""Real Redis and Valkey servers on loopback: alone, behind Sentinel, and as a Cluster."""

import contextlib
import signal
import socket
import threading

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from devcluster.setup.programs import program
from tests.support.processes import eventually, free_port, listening, running

# Valkey gets a few tests in every run, which name it, and all of them in the wide run.
FLAVOURS = [
    pytest.param("redis", marks=pytest.mark.engine),
    pytest.param("valkey", marks=[pytest.mark.engine, pytest.mark.wide]),
]


class Server:
    def __init__(self, flavour, folder, *settings, config=None, tls=None):
        """`tls` is a folder with ca.pem and server.pem."""
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = folder / str(self.port)
        self.folder.mkdir()
        ports = ["--port", 0, "--tls-port", self.port] if tls else ["--port", self.port]
        self._command = [program(f"{flavour}-server")]
        if config:
            (self.folder / "server.conf").write_text(config)
            self._command += [self.folder / "server.conf"]
        self._command += [*settings, "--bind", "127.0.0.1", *ports, "--dir", self.folder]
        self._command += ["--save", "", "--repl-diskless-sync-delay", 0]
        self._stack = contextlib.ExitStack()
        options = {"protocol": 2, "retry": Retry(NoBackoff(), 1)}
        if tls:
            options |= {"ssl": True, "ssl_ca_certs": tls / "ca.pem", "ssl_check_hostname": False}
            options |= {"ssl_certfile": tls / "server.pem"}
        self.admin = redis.Redis("127.0.0.1", self.port, **options)

    def start(self):
        self.process = self._stack.enter_context(running(self._command, self.folder / "log"))
        eventually(lambda: listening(self.port), interval=0.01)
        return self

    def stop(self, *exception):
        self.admin.close()
        self._stack.close()

    __enter__, __exit__ = start, stop

    def __call__(self, *command):
        """A raw reply, which redis-py has not reshaped."""
        connection = self.admin.connection_pool.get_connection()
        try:
            connection.send_command(*command)
            return connection.read_response()
        finally:
            self.admin.connection_pool.release(connection)

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def cluster(flavour, folder, *settings, replica=False, tls=None):
    """Three primaries. With `replica`, a fourth server follows the first."""
    ranges = [(0, 5000), (5001, 10000), (10001, 16383)]
    with contextlib.ExitStack() as stack:
        servers = []
        for _ in range(len(ranges) + replica):
            bus = free_port()
            options = ["--cluster-enabled", "yes", "--cluster-port", bus, *settings]
            server = stack.enter_context(Server(flavour, folder, *options, tls=tls))
            for other in servers:
                other("CLUSTER", "MEET", "127.0.0.1", server.port, bus)
            servers.append(server)
        for server, slots in zip(servers, ranges, strict=False):
            server("CLUSTER", "ADDSLOTSRANGE", *slots)
        eventually(lambda: all(b"cluster_state:ok" in s("CLUSTER", "INFO") for s in servers))
        if replica:
            servers[-1]("CLUSTER", "REPLICATE", servers[0]("CLUSTER", "MYID"))
            eventually(lambda: servers[-1].admin.info().get("master_link_status") == "up")
            eventually(lambda: all(b"slave" in s("CLUSTER", "NODES") for s in servers))
        yield servers


@contextlib.contextmanager
def sentinel(flavour, folder, config=""):
    """A primary, its replica, and a Sentinel that knows them as "cache"."""
    with (
        Server(flavour, folder) as primary,
        Server(flavour, folder, "--replicaof", "127.0.0.1", primary.port) as replica,
    ):
        eventually(lambda: replica.admin.info()["master_link_status"] == "up")
        config += f"sentinel monitor cache 127.0.0.1 {primary.port} 1\n"
        with Server(flavour, folder, "--sentinel", config=config) as watcher:
            yield primary, replica, watcher


@contextlib.contextmanager
def impostor(answer):
    """A server that greets like Redis, then calls `answer(connection)` for the next command."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                connection, _ = listener.accept()
                with connection, contextlib.suppress(OSError):
                    while b"HELLO" in connection.recv(1 << 16):
                        connection.sendall(b"*0\r\n")
                    answer(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield f"redis://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


class Address:
    """One address in front of any server, as a Service is. A connection stays where it began."""

    def __init__(self, server):
        self.server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self.server.port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=_relay, args=ends, daemon=True).start()


def _relay(source, target):
    with source:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
