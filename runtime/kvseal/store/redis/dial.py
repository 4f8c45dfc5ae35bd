"""Opening a socket to a server, with the name lookup and the TLS handshake under one deadline."""

import contextlib
import ipaddress
import socket
import threading
from concurrent.futures import Future

from kvseal.store.redis.url import Endpoint, Tls
from kvseal.store.redis.wire import Deadline

# An idle connection is probed this often, so that a firewall on the way does not forget it.
KEEPALIVE_SECONDS = 30


def dial(endpoint: Endpoint, tls: Tls | None, deadline: Deadline) -> socket.socket:
    if not tls:
        return _connect(endpoint, deadline)
    context = tls.context()
    with _connect(endpoint, deadline) as plain:
        plain.settimeout(deadline.left())
        return context.wrap_socket(plain, server_hostname=endpoint.host)


def _connect(endpoint: Endpoint, deadline: Deadline) -> socket.socket:
    host, port = endpoint
    if port is None:
        return _unix(host, deadline.left())
    *others, last = _resolve(host, deadline.left())
    for address in others:
        with contextlib.suppress(OSError):
            return _tcp(address, port, deadline.half().left())
    return _tcp(last, port, deadline.left())


def _unix(path: str, timeout: float) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


def _tcp(address: str, port: int, timeout: float) -> socket.socket:
    sock = socket.create_connection((address, port), timeout)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    if hasattr(socket, "TCP_KEEPIDLE"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
    return sock


def _resolve(host: str, timeout: float) -> list[str]:
    """A host's addresses. The resolver takes no timeout, so its thread may be left behind."""
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    answer: Future[list[str]] = Future()

    def look_up() -> None:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            answer.set_result([str(address[0]) for *_, address in found])
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=look_up, name="kvseal-resolve", daemon=True).start()
    return answer.result(timeout)
