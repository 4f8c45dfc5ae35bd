import contextlib

import redis

from devcluster.setup.programs import program
from tests.support.processes import eventually, free_port, listening, running
from tests.vllm.pod import salt_of


class Store:
    """A Redis that a test can stop, and bring back on the same port."""

    def __init__(self, folder):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port)
        self.ranks = 1
        """How many entries a block has."""
        self._folder = folder
        self._running = contextlib.ExitStack()

    def start(self):
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", self.port]
        command += ["--save", "", "--dir", self._folder]
        self.process = self._running.enter_context(running(command, self._folder / "log"))
        eventually(lambda: listening(self.port))

    def stop(self):
        self._running.close()

    def keys(self, env, tenant):
        return set(self.client.scan_iter(f"*:{salt_of(env, tenant).tenant_label}:0:*"))

    def wait_for(self, count, env, tenant):
        eventually(lambda: len(self.keys(env, tenant)) == count * self.ranks)
        return self.keys(env, tenant)
