"""What SGLang's real steps cost with the guard on a simulated GPU."""

import contextlib
import sys
from collections import deque
from unittest import mock

import pytest

from kvseal.engines.contract import SlotGuard
from kvseal.engines.sglang import mirrors, pool
from kvseal.engines.sglang.free_list import FreeList
from kvseal.engines.sglang.offload.host_pool import HostPool
from kvseal.engines.sglang.tracker import STOPPED
from kvseal.state.kernels import triton_checks
from kvseal.state.owners import Owners
from tests.gpu.simulated import SimulatedGpu
from tests.sglang.inside.checks import after, in_row
from tests.sglang.inside.core import tokens
from tests.sglang.inside.tree import retracting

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


def counted_step(core, gpu):
    def is_on_host(tensor):
        """The batch's lengths, and the numbers of HiCache's pages in host memory."""
        reader = sys._getframe(2)
        is_lengths = tensor is getattr(reader.f_locals.get("batch"), "seq_lens_cpu", None)
        if not (on_host := is_lengths or reader.f_code is HostPool.pages.__code__):
            print(f"read by {reader.f_code.co_qualname} for {reader.f_back.f_code.co_qualname}")
        return on_host

    with gpu.watched(is_on_host) as counts:
        core.step()
    return dict(counts)


def decode_in_a_full_pool(core):
    """The counts of each step. Requests take pages in them, for which others are evicted."""
    with on_a_gpu(core) as gpu:
        shared = tokens(8)
        for number in range(14):
            core.run(f"cached {number}", shared + tokens(16), "victim")
        for number in range(3):
            core.add(str(number), tokens(5 + number), str(number), max_tokens=2 * STEPS)
        core.step(5)
        cached = core.held()
        spent = [counted_step(core, gpu) for _ in range(STEPS)]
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
    with mock.patch.object(
        FreeList, "pop_taken", lambda own, calls, ask=FreeList.pop_taken: ask(own, 0)
    ):
        assert any(step.get("waits") for step in decode_in_a_full_pool(core))


@pytest.mark.having("drafts")
def test_nor_does_a_step_that_speculates_and_takes_pages(kind):
    with on_a_gpu(kind) as gpu:
        for number in range(4):
            kind.run(f"cached {number}", tokens(3 * kind.grain), "victim")
        for number in range(2):
            prompt = tokens((3 * number - 32) % kind.page + 2)
            kind.add(str(number), prompt, str(number), max_tokens=80)
        kind.step(4)
        before = kind.requests["0"].kv.kv_allocated_len
        spent = [counted_step(kind, gpu) for _ in range(STEPS)]
        assert kind.requests["0"].kv.kv_allocated_len // kind.page > before // kind.page
        assert len(kind.sent["0"]) > 2 * STEPS, "no guess was right"
        kind.drain()
        assert all(map(kind.is_sound, "01"))
    assert [step.get("waits") for step in spent] == [None] * STEPS
    assert max(step.get("launches", 0) for step in spent) in (1, 2)


def waits_as_requests_come_and_go(core, size):
    """They hit, share a prompt, take two chunks, end, are aborted, and are retracted.

    One may come back from the store. That step does not count: a load's pages are always read.
    """
    shared, waits, tracker = tokens(size + 3), 0, core.scheduler._tracker
    spy = mock.patch.object(tracker, "note_loads", wraps=tracker.note_loads)
    with on_a_gpu(core) as gpu, retracting(), spy as loads:
        for name, answer in {"first": 6, "twin": 30}.items():
            core.add(name, shared + tokens(2), max_tokens=answer)
        core.add("aborted", tokens(5), "other", max_tokens=size)
        while len(core.endings) < 4 or not core.scheduler.is_fully_idle():
            if "first" in core.endings and "hit" not in core.prompts:
                core.add("hit", shared + tokens(size + 1), max_tokens=12)
                core.abort("aborted")
            loads.reset_mock()
            waits += counted_step(core, gpu).get("waits", 0) * (not loads.called)
        assert all(map(core.is_sound, ("first", "twin", "hit")))
        assert core.requests["hit"].cached_tokens >= size
        assert any(one.retraction_count for one in core.requests.values())
    return waits


def test_nor_does_a_step_in_which_a_request_starts_or_ends(core):
    assert waits_as_requests_come_and_go(core, 32) == 0


def test_nor_does_one_with_any_kind_of_state(kind):
    assert waits_as_requests_come_and_go(kind, 64) == 0


def test_nor_does_a_long_answer_in_a_full_pool(kind):
    """Its window slides, its state is checkpointed, and it evicts those of others."""
    with on_a_gpu(kind) as gpu:
        kind.fill("earlier")
        cached, spent = kind.held(), []
        for number in range(2):
            kind.add(str(number), tokens(55 + number), str(number), max_tokens=80)
        while {"0", "1"} - kind.endings.keys():
            spent.append(counted_step(kind, gpu))
        assert cached - kind.held(), "nothing was evicted"
        assert all(map(kind.is_sound, "01"))
    assert {step.get("waits") for step in spent} == {None}
    # One to check, and one for each id space that has anything to zero.
    assert max(step.get("launches", 0) for step in spent[:-3]) <= 3


def test_tritons_check_takes_each_of_a_steps_tensors_as_it_is(kind):
    with on_a_gpu(kind) as gpu:
        checks = kind.scheduler._steps.guard._checks
        with mock.patch.object(checks, "confine_slots", wraps=checks.confine_slots) as confine:
            kind.run("first", prompt := kind.prompt(), max_tokens=4)
            assert kind.run("hit", prompt, max_tokens=4)
    tables = [table for call in confine.call_args_list for table in call.args[0]]
    assert tables
    assert all(map(triton_checks.Checks([Owners(1)], gpu).can_take, tables))


def pages_saved(core):
    entries = core.scheduler._storage._entries
    with mock.patch.object(entries, "put_many", wraps=entries.put_many) as put:
        for number in range(4):
            core.add(str(number), tokens(41), str(number), max_tokens=4)
        core.drain()
    return sum(len(call.args[0]) for call in put.call_args_list)


def test_a_stream_two_steps_deep_seals_as_much_as_a_cpu(stored):
    on_a_cpu, steps, pauses = pages_saved(stored), stored.scheduler._steps, deque()
    stored.tick(3601)
    stored.step(2)

    def hold_and_check(batch, check=steps.check):
        pauses.append(gpu.pause(gpu.model))
        check(batch)

    def let_go_and_confirm(confirm=steps.confirm):
        pauses.popleft().open()
        confirm()

    with (
        on_a_gpu(stored) as gpu,
        mock.patch.multiple(steps, check=hold_and_check, confirm=let_go_and_confirm),
    ):
        assert pages_saved(stored) >= 0.9 * on_a_cpu >= 36


def test_it_would_wait_if_the_host_did_not_follow_the_rows(core):
    with mock.patch.object(mirrors, "known", return_value=None):
        assert waits_as_requests_come_and_go(core, 32)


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


@pytest.mark.faults
def test_a_chunk_that_the_host_takes_for_sound_leaves_the_tree_when_its_check_is_read(core):
    core.run("victim", theirs := tokens(9), "victim")
    core.scheduler.supervisor.violated = False
    with after("prepare_for_extend", in_row(4)(core.slot_of(theirs[0]))):
        core.add("reader", own := tokens(80))
        core.drain()
    assert core.endings["reader"] == STOPPED
    assert not core.held() & set(own)
    assert core.run("again", own) == 0
