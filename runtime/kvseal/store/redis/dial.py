"""Opening a socket to a server, with the name lookup and the TLS handshake under one deadline."""

import contextlib
import ipaddress
import socket
import ssl
import threading
from collections.abc import Iterable
from concurrent.futures import Future

from kvseal.core.errors import StoreError
from kvseal.store.redis.url import Endpoint, Tls
from kvseal.store.redis.wire import Deadline

# An idle connection is probed this often, so that a firewall on the way does not forget it.
KEEPALIVE_SECONDS = 30
# OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH.
WRONG_NAME = (62, 64)


class Dialer:
    """Opens sockets to one server. Its certificate must be for its own host, or for an alias."""

    def __init__(self, endpoint: Endpoint, tls: Tls | None, aliases: Iterable[str] = ()) -> None:
        self.endpoint = endpoint
        self._tls = tls
        self._names = list(dict.fromkeys([endpoint.host, *aliases]))

    def dial(self, deadline: Deadline) -> socket.socket:
        if not self._tls:
            return _connect(self.endpoint, deadline)
        context, names = self._tls.context(), self._names
        # OpenSSL checks one name in a handshake, so the name that passed is tried first next time.
        for name in names:
            with _connect(self.endpoint, deadline) as plain:
                plain.settimeout(deadline.left())
                try:
                    secured = context.wrap_socket(plain, server_hostname=name)
                except ssl.SSLCertVerificationError as error:
                    if error.verify_code not in WRONG_NAME:
                        raise
                    continue
            self._names = list(dict.fromkeys([name, *names]))
            return secured
        raise StoreError(
            f"its certificate is not for {' or '.join(names)}; "
            "give the store's URL a host that every server's certificate names"
        )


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
