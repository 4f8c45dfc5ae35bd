import os
import random
import signal
import time
import types

import pytest

from kvseal.cli import main
from kvseal.probe import client, experiment
from tests.probe.server import KEY_A, KEY_B, Server

KEYS = ("--key-a", KEY_A, "--key-b", KEY_B)


@pytest.fixture
def waits():
    """What the probe has slept for."""
    return []


@pytest.fixture
def serve(monkeypatch, waits):
    """Starts servers, and puts the probe on their clock, so that no load can sway a verdict."""
    servers = []
    clock = types.SimpleNamespace(
        perf_counter=lambda: sum(server.now for server in servers),
        monotonic=time.monotonic,
        sleep=lambda seconds: seconds and waits.append(seconds),
    )
    monkeypatch.setattr(client, "time", clock)
    monkeypatch.setattr(experiment, "time", clock)

    def start(**fleet):
        servers.append(Server(**fleet))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def probe(capsys, monkeypatch):
    """Runs the command, seeded. Whatever else a test checks, no credential may be in the output."""
    for name in [name for name in os.environ if name.startswith("KVSEAL_PROBE_")]:
        monkeypatch.delenv(name)
    # The command takes no seed: a second run with it would find the first one's prompts cached.
    seeded = random.Random(0)
    monkeypatch.setattr(experiment, "random", types.SimpleNamespace(SystemRandom=lambda: seeded))

    def run(url, *flags, keys=KEYS):
        with pytest.raises(SystemExit) as stopped:
            main(["probe", url, "--rounds", "10", "--words", "64", *keys, *map(str, flags)])
        out, err = capsys.readouterr()
        assert "5ecret" not in out + err
        return types.SimpleNamespace(status=stopped.value.code, out=out, err=err)

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
