"""The cores that a test can take, one at most: those in CORES.

A process can hold only one, so pytest forks for each, after it has imported SGLang. The tests of a
core share it, and those that take none share a process too.
"""

import copy
import functools
import os
import sys
from collections import defaultdict
from unittest import mock

import pytest
import torch
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.pool_host import base
from sglang.srt.plugins import load_plugins

from kvseal.engines.sglang.flags import STORE_ARGS
from tests.conformance import kinds
from tests.sglang import kernels
from tests.sglang.inside.architectures import ARCHITECTURES
from tests.sglang.inside.core import ENV, Core, saved
from tests.sglang.inside.rig import Kind

CORES = {"core", "stored", "stock", "stock_with_hicache", "kind", "stock_kind"}
# The other architectures are wide.
USUAL = {"GLM-5.3, MTP", "Qwen3.5, MTP", "Gemma"}
POOL = ["--max-total-tokens=256", "--context-length=256", "--max-running-requests=8"]
POOL += ["--chunked-prefill-size=32", "--page-size=4"]
LARGER_POOL = ["--max-total-tokens=768", "--context-length=512", "--max-running-requests=8"]
LARGER_POOL += ["--chunked-prefill-size=128", "--page-size=16"]
# The host memory that HiCache sees. Ours must start in a small pod, where a stock one would not.
FREE_BYTES = {True: 2 << 30, False: 11 << 30}


def pytest_configure(config):
    kinds.add_markers(config)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Each child goes on to pytest's own loop, with the tests of one core."""
    by_core = defaultdict(list)
    for item in sorted(session.items, key=lambda item: bool(item.get_closest_marker("faults"))):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        variant = params.get("core"), params.get("architecture")
        by_core[frozenset(CORES.intersection(item.fixturenames)), variant].append(item)
    for architecture in {architecture for _, (_, architecture) in by_core} - {None}:
        architecture.register()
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


@functools.cache
def _made_of(architecture, sealed):
    load_plugins()
    kernels.register()
    ENV["SGLANG_MAMBA_CONV_DTYPE"] = "float32"  # or a token would not fit
    args = [*LARGER_POOL, *architecture.args]
    if architecture.draft:
        args.append(f"--speculative-draft-model-path={saved(architecture.draft)}")
    if stores := sealed and architecture.store:
        args = ["--hicache-ratio=2", *args, *STORE_ARGS]
    ENV["KVSEAL_STORE_URL"] = "memory://" * stores
    not_a_cpu = copy.copy(kv_cache_configurator.current_platform)
    not_a_cpu.is_cpu = lambda: False
    with (
        mock.patch.object(base, "available_host_memory_bytes", return_value=FREE_BYTES[sealed]),
        # SGLang chooses sparse attention's kernels by the GPU, even on a CPU.
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
        # On a CPU it would refuse fp8.
        mock.patch.object(kv_cache_configurator, "current_platform", not_a_cpu),
    ):
        return Kind(architecture, *args, sealed=sealed)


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


def pytest_generate_tests(metafunc):
    given = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "architecture" not in given:
        kinds.parametrize(metafunc, ARCHITECTURES, USUAL)


@pytest.fixture
def kind(architecture):
    yield from _left_empty(_made_of(architecture, sealed=True))


@pytest.fixture
def stored_kind(kind):
    return kind


@pytest.fixture
def stock_kind(architecture):
    return _made_of(architecture, sealed=False)
