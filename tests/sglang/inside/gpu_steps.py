"""What SGLang's real decode steps cost with the guard on a simulated GPU."""

import contextlib
from unittest import mock

import pytest

from kvseal.engines.contract import SlotGuard
from kvseal.engines.sglang import pool
from kvseal.engines.sglang.free_list import FreeList
from kvseal.engines.sglang.tracker import STOPPED
from tests.gpu.simulated import SimulatedGpu
from tests.sglang.inside.core import tokens

STEPS = 12


@contextlib.contextmanager
def on_a_gpu(core):
    """The pool is empty before and after, so each guard knows all that it needs to."""
    steps, acks = core.scheduler._steps, core.scheduler.supervisor.acks
    pools = pool.find(core.scheduler.tp_worker.model_runner, core.scheduler.draft_worker)
    with (gpu := SimulatedGpu()).installed():
        guard = SlotGuard(acks.sender(0), pools, clock=float)
    with mock.patch.object(steps, "guard", guard):
        try:
            yield gpu
        finally:
            core.drain()
            core.follow(enabled=False)
            core.step(2)
    assert core.held() == set()


def decode_in_a_full_pool(core):
    """The counts of each step. Requests take pages in them, for which others are evicted."""
    with on_a_gpu(core) as gpu:
        shared = tokens(8)
        for number in range(14):
            core.run(f"cached {number}", shared + tokens(16), "victim")
        for number in range(3):
            core.add(str(number), tokens(5 + number), str(number), max_tokens=2 * STEPS)
        core.step(5)
        cached, spent = core.held(), []

        def is_on_host(tensor):
            return tensor is core.scheduler.running_batch.seq_lens_cpu

        for _ in range(STEPS):
            with gpu.watched(is_on_host) as counts:
                core.step()
            spent.append(dict(counts))
        assert cached - core.held(), "nothing was evicted"
        core.drain()
        assert all(map(core.is_sound, "012"))
    return spent


def test_a_decode_step_makes_the_host_wait_for_nothing(core):
    spent = decode_in_a_full_pool(core)
    assert [step.get("waits") for step in spent] == [None] * STEPS
    # One to check, and one more if there is anything to zero. In Triton, the check is two.
    assert {step["launches"] for step in spent} == {1, 2}


def test_it_would_wait_if_the_pages_were_read_from_the_device(core):
    with mock.patch.object(FreeList, "only_take", return_value=[]):
        assert any(step.get("waits") for step in decode_in_a_full_pool(core))


def test_the_hosts_copy_follows_a_free_list_that_something_else_has_changed(core):
    allocator = core.scheduler.token_to_kv_pool_allocator
    core.add("running", tokens(5), max_tokens=STEPS)
    core.step(3)
    allocator.free_pages = allocator.free_pages.flip(0)
    core.drain()
    assert core.is_sound("running")


@pytest.mark.faults
def test_a_copy_that_is_wrong_stops_the_request_and_gives_it_nothing(core):
    core.scheduler.supervisor.violated = False  # after a violation, the list is always read
    core.run("victim", theirs := tokens(9), "victim")
    core.add("reader", tokens(5), max_tokens=STEPS)
    core.step(3)
    core.scheduler.token_to_kv_pool_allocator.free_pages[0] = core.slot_of(theirs[0]) // core.page
    core.drain()
    assert core.endings["reader"] == STOPPED
    assert not core.read["reader"] & set(theirs)
