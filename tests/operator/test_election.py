"""The leader, while the API server comes and goes. Time passes only when the election sleeps."""

import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from kubernetes import client
from kubernetes.leaderelection import leaderelection

from kvseal_operator.cluster import election
from kvseal_operator.cluster.api import Api

START = 1_900_000_000
SHORT_OUTAGE = range(START + 10, START + 15)
LONG_OUTAGE = range(START + 40, START + 100)


class Clock:
    now = START

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < LONG_OUTAGE.stop, "the leader never gave up"


class Leases(BaseHTTPRequestHandler):
    """It holds one Lease, and hangs up during an outage."""

    def do_GET(self):
        if self.server.clock.now in (*SHORT_OUTAGE, *LONG_OUTAGE):
            return
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(self.server.lease)

    def do_PUT(self):
        self.server.lease = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.renewed_at = self.server.clock.now
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Leases) as server:
        server.lease, server.clock = b'{"spec": {}}', Clock()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_leader_outlasts_a_short_outage_and_exits_in_a_long_one(server, monkeypatch):
    exits, won = queue.Queue(), threading.Event()
    monkeypatch.setattr(election, "os", SimpleNamespace(_exit=exits.put))
    monkeypatch.setattr(leaderelection, "time", server.clock)
    settings = client.Configuration(host=f"http://127.0.0.1:{server.server_port}")
    settings.proxy, settings.retries = None, 0
    election.Election(Api(client.ApiClient(settings), "", False), "ours", "lease").stand(won.set)

    assert won.wait(60)
    assert exits.get(timeout=60) == 1
    assert server.renewed_at > SHORT_OUTAGE.stop
    # It is gone before another may take the lease.
    assert LONG_OUTAGE.start < server.clock.now < server.renewed_at + election.LEASE_SECONDS
