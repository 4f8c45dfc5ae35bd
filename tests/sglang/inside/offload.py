"""HiCache with the sealed back end, on a store in memory."""

import contextlib
import hashlib
import threading
from unittest import mock

import pytest

from kvseal.core.encoding import encode
from kvseal.engines.sglang.tracker import STOPPED
from kvseal.store import metrics
from tests.sglang.inside.checks import PLANTS, misled
from tests.sglang.inside.core import tokens
from tests.sglang.inside.tree import purge


@contextlib.contextmanager
def stalled(core, call):
    """Gives an event that is set once the store has been called."""
    entries, called, go_on = core.scheduler._storage._entries, threading.Event(), threading.Event()
    real = getattr(entries, call)

    def stall(*args):
        called.set()
        go_on.wait()
        return real(*args)

    with mock.patch.object(entries, call, stall):
        try:
            yield called
        finally:
            go_on.set()


def on_host(core):
    return any(staging.by_page.any() for staging in core.scheduler._storage.stagings)


def test_immediate_still_saves_a_prompt_and_its_answer(stored):
    stored.follow(scrub="Immediate")
    stored.add("first", prompt := tokens(9), max_tokens=8)
    stored.step_until(lambda: "first" in stored.endings)
    stored.run("other", tokens(3))
    assert stored.held() == set()
    assert stored.run("next turn", prompt + stored.sent["first"]) == 16


def test_a_purge_is_not_done_while_a_page_from_before_it_is_staged(stored):
    with stalled(stored, "put_many") as called:
        stored.add("first", tokens(9))
        stored.step_until(called.is_set)
        purge(stored, "acme")
        stored.step(4)
        assert (stored.held(), on_host(stored)) == (set(), True)
        assert stored.tick()["staleHeld"] == 2
    stored.step_until(lambda: stored.tick()["staleHeld"] == 0)
    assert not on_host(stored)


def test_what_was_being_fetched_when_a_purge_came_is_not_used(stored):
    stored.follow(scrub="Immediate")
    stored.run("first", prompt := tokens(9))
    with stalled(stored, "get_run") as called:
        stored.add("waiting", prompt)
        stored.step_until(called.is_set)
        purge(stored, "acme")
        stored.step(4)
        assert "waiting" in stored.endings
    stored.drain()
    assert stored.requests["waiting"].cached_tokens == 0
    stored.step_until(lambda: not on_host(stored))


def test_under_per_boundary_a_slow_lookup_holds_no_other_tenant_up(stored):
    stored.follow(batching="PerBoundary")
    with stalled(stored, "count_present") as called:
        stored.add("slow", tokens(30))
        stored.step_until(called.is_set)
        stored.add("other", tokens(3), "zephyr")
        stored.step(6)
        assert list(stored.endings) == ["other"]


@pytest.mark.faults
def test_a_load_into_a_page_that_is_in_use_stops_its_holder_and_shows_it_nothing(stored):
    """It needs a save, so it comes before any other fault."""
    stored.follow(scrub="Immediate")
    stored.run("first", theirs := tokens(9))
    stored.add("holder", own := tokens(5), "zephyr", max_tokens=40)
    stored.step_until(lambda: len(stored.sent["holder"]) >= 2)
    free = stored.scheduler.token_to_kv_pool_allocator.free_pages
    free[0] = stored.slot_of(own[0]) // stored.page
    # However long the store takes, the holder neither ends nor takes that page itself.
    with mock.patch.object(stored.scheduler, "update_running_batch", return_value=None):
        stored.add("loaded", theirs)
        stored.step_until(lambda: "loaded" in stored.endings)
    stored.drain()
    assert (stored.requests["loaded"].cached_tokens, stored.endings["holder"]) == (8, STOPPED)
    assert not stored.read["holder"] & set(theirs)


@pytest.mark.faults
def test_nothing_is_saved_after_a_violation(stored):
    misled(stored, *PLANTS["a column of its own"])
    stored.follow(scrub="Immediate")
    stored.run("later", prompt := tokens(9))
    assert stored.run("again", prompt) == 0
    assert any(one.labels["reason"] == "violation" for one in metrics.DROPPED.collect()[0].samples)


def test_a_prompt_that_the_engine_holds_whole_does_not_wait_for_the_store(stored):
    stored.run("first", prompt := tokens(9))
    with stalled(stored, "count_present") as called:
        assert (stored.run("again", prompt), called.is_set()) == (8, False)


def test_a_spent_budget_still_saves_a_conversation_that_has_come_back(stored):
    storage = stored.scheduler._storage
    # A burst is 24 pages, of which a new conversation may have 3, and a first return 7 more.
    stored.follow(scrub="Immediate", max_write_rate=storage._pools["kv"].page_bytes // 5)
    with mock.patch.object(storage._budget, "_clock", return_value=storage._budget._filled_at):
        stored.run("spends it", tokens(17))
        stored.run("new", other := tokens(17))
        stored.run("first", first := tokens(9))
        stored.run("second", second := first + tokens(8))
        assert (stored.run("new, again", other), stored.run("second, again", second)) == (0, 16)


def test_the_entries_of_a_models_own_kv_keep_their_format(stored):
    """Change it, and what every running fleet has stored is a miss after the upgrade."""
    ((staging, store),) = stored.scheduler._storage._pools["kv"]._parts
    shape = staging.by_page[0].shape
    layout = f"(1, 'MHATokenToKVPoolHost', 'layer_first', torch.float32, {shape}, 'torch_native')"
    assert (shape[0], shape[2], staging.by_page.element_size()) == (2, 4, 1)
    assert store._digest == hashlib.sha256(encode(layout, 0, 1)).digest()
