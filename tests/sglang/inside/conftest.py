"""The cores that a test can take, one at most: `core`, `stored`, `stock`, `stock_with_hicache`.

A process can hold only one, so pytest forks for each, after it has imported SGLang. The tests of a
core share it, and those that take none share a process too.
"""

import functools
import os
import sys
from collections import defaultdict
from unittest import mock

import pytest
from sglang.srt.mem_cache.pool_host import base

from kvseal.engines.sglang.launcher import STORE_ARGS
from tests.sglang.inside.core import ENV, Core

CORES = {"core", "stored", "stock", "stock_with_hicache"}
POOL = ["--max-total-tokens=256", "--context-length=256", "--max-running-requests=8"]
POOL += ["--chunked-prefill-size=32", "--page-size=4"]
# The host memory that HiCache sees. Ours must start in a small pod, where a stock one would not.
FREE_BYTES = {True: 2 << 30, False: 11 << 30}


def pytest_configure(config):
    config.addinivalue_line("markers", "faults: leaves its core with a fault, so it runs last")


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Each child goes on to pytest's own loop, with the tests of one core."""
    by_core = defaultdict(list)
    for item in sorted(session.items, key=lambda item: bool(item.get_closest_marker("faults"))):
        variant = item.callspec.params.get("core") if hasattr(item, "callspec") else None
        by_core[frozenset(CORES.intersection(item.fixturenames)), variant].append(item)
    for items in by_core.values():
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            session.items, session.testsfailed = items, 0
            return None
        session.testsfailed += os.waitpid(child, 0)[1] != 0
    return True


@functools.cache
def _made(*args, sealed=True, store=""):
    ENV["KVSEAL_STORE_URL"] = store
    with mock.patch.object(base, "available_host_memory_bytes", return_value=FREE_BYTES[sealed]):
        return Core(*POOL, *args, sealed=sealed)


def _left_empty(core):
    """SGLang checks, when it is idle, that no page has leaked. So does this, for the ledger."""
    yield core
    core.drain()
    core.follow(enabled=False)
    core.step(2)
    held, states = core.held(), core.scheduler.supervisor.ledger.states()
    core.follow()
    core.forget()
    assert (held, states["clean"]) == (set(), sum(states.values())), states


@pytest.fixture(
    params=[
        pytest.param((), id="overlap"),
        pytest.param(("--disable-overlap-schedule", "--enable-priority-scheduling"), id="priority"),
        pytest.param(("--page-size=1",), id="pages of one", marks=pytest.mark.wide),
    ]
)
def core(request):
    yield from _left_empty(_made(*request.param))


@pytest.fixture
def stored():
    yield from _left_empty(_made("--hicache-ratio=2", *STORE_ARGS, store="memory://"))


@pytest.fixture
def stock():
    return _made(sealed=False)


@pytest.fixture
def stock_with_hicache():
    return _made("--enable-hierarchical-cache", sealed=False)
