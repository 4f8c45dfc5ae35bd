"""The cluster's private network: one namespace with a bridge, and one more for each pod.

Nothing in it has a route to the machine's network. What must cross is relayed, socket by socket.
"""

import asyncio
import contextlib
import ctypes
import itertools
import os
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import IPv4Network

from pyroute2 import IPRoute

PODS = IPv4Network("10.244.0.0/16")
SERVICES = IPv4Network("10.96.0.0/16")
GATEWAY = str(PODS[1])

CLONE_NEWNET = 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _this_namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextlib.contextmanager
def entered(namespace: int) -> Iterator[None]:
    """Move this thread, and so what it opens or starts, into a namespace. Never await inside."""
    home = _this_namespace()
    _check(libc.setns(namespace, CLONE_NEWNET))
    try:
        yield
    finally:
        _check(libc.setns(home, CLONE_NEWNET))
        os.close(home)


@dataclass(frozen=True)
class Sandbox:
    namespace: int
    ip: str

    def close(self) -> None:
        os.close(self.namespace)


class Network:
    """Creating one moves the calling thread, and all that it starts later, off the machine's."""

    def __init__(self) -> None:
        # No thread can return to the machine's namespace, so one stays behind to open sockets.
        self._outside = ThreadPoolExecutor(max_workers=1)
        self._outside.submit(lambda: None).result()
        _check(libc.unshare(CLONE_NEWNET))
        self._namespace = _this_namespace()
        self._hosts = itertools.count(2)
        with IPRoute() as ip:
            ip.link("set", index=1, state="up")
            # On loopback, one address makes its whole network local: that covers every Service.
            ip.addr("add", index=1, address=str(SERVICES[1]), prefixlen=SERVICES.prefixlen)
            # Without a fixed address, a bridge takes a new one whenever a pod comes or goes.
            ip.link("add", ifname="pods", kind="bridge", address="02:00:00:00:00:01")
            self._bridge = ip.link_lookup(ifname="pods")[0]
            ip.addr("add", index=self._bridge, address=GATEWAY, prefixlen=PODS.prefixlen)
            ip.link("set", index=self._bridge, state="up")

    async def sandbox(self) -> Sandbox:
        return await asyncio.to_thread(self._sandbox, next(self._hosts))

    def _sandbox(self, host: int) -> Sandbox:
        with entered(self._namespace):
            _check(libc.unshare(CLONE_NEWNET))
            sandbox = Sandbox(_this_namespace(), str(PODS[host]))
        with IPRoute() as ip:
            peer = {"ifname": "eth0", "net_ns_fd": sandbox.namespace}
            ip.link("add", ifname=f"pod{host}", kind="veth", peer=peer)
            link = ip.link_lookup(ifname=f"pod{host}")[0]
            ip.link("set", index=link, master=self._bridge, state="up")
        with entered(sandbox.namespace), IPRoute() as ip:
            link = ip.link_lookup(ifname="eth0")[0]
            ip.addr("add", index=link, address=sandbox.ip, prefixlen=PODS.prefixlen)
            ip.link("set", index=1, state="up")
            ip.link("set", index=link, state="up")
            ip.route("add", dst=str(SERVICES), gateway=GATEWAY)
        return sandbox

    async def listen_outside(self, port: int) -> socket.socket:
        """A socket that listens on the machine's loopback."""
        return await asyncio.wrap_future(
            self._outside.submit(socket.create_server, ("127.0.0.1", port))
        )

    async def connect_outside(self, host: str, port: int) -> socket.socket:
        return await asyncio.wrap_future(
            self._outside.submit(socket.create_connection, (host, port), 10)
        )
