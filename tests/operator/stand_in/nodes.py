"""The stand-in on several nodes: its pods find one another, and stop together."""

import os
import socket
import threading
import time

from kvseal.engines.launch import nodes


def meet():
    """In a worker, it never returns."""
    if not (own := nodes.from_env()):
        return
    if own.rank:
        leader = _reach(own.store)
        with socket.create_server(("", nodes.READY_PORT)) as ready:
            threading.Thread(target=_hold_hooks, args=[ready], daemon=True).start()
            _end_with(leader)
    listener = socket.create_server(own.store)
    for _ in range(1, own.count):
        threading.Thread(target=_end_with, args=[listener.accept()[0]], daemon=True).start()


def _reach(address):
    while True:
        try:
            return socket.create_connection(address)
        except OSError:
            time.sleep(0.2)


def _hold_hooks(listener):
    """A probe says nothing. A preStop hook asks, and has no answer before the end."""
    held = []
    while True:
        if (caller := listener.accept()[0]).recv(1):
            held.append(caller)


def _end_with(peer):
    try:
        peer.recv(1)
    finally:
        os._exit(0)
