"""The connector's two halves under vLLM's scheduler, with a real store."""

import json
import threading
import time
from types import SimpleNamespace
from unittest import mock

from vllm.logging_utils.dump_input import prepare_object_to_dump
from vllm.v1.request import RequestStatus

from tests.vllm.inside.core import ENV, RIGHT, Core, request
from tests.vllm.inside.isolation import OTHER, SECRET, plant_once
from tests.vllm.mounts import set_policy, signed


def saved(core):
    return sum(len(one.blocks) for step in core.steps for one in step.kv_connector_metadata.saves)


def test_another_core_loads_the_saved_blocks_into_the_right_places(asynchronous):
    first, second = Core(asynchronous, store=True), Core(asynchronous, store=True)
    assert (first.run("a", SECRET), saved(first)) == (len(SECRET), 2)
    assert (second.run("a", SECRET), saved(second), second.tokens["a"]) == (5, 0, [RIGHT])


def test_a_failed_load_is_recomputed_and_saved_again(asynchronous):
    Core(asynchronous, store=True).run("a", SECRET)
    core = Core(asynchronous, store=True)
    with mock.patch.object(core.worker.connector._entries, "get_run", return_value=[]):
        assert (core.run("a", SECRET), saved(core), core.tokens["a"]) == (len(SECRET), 2, [RIGHT])


def test_a_request_that_is_aborted_while_it_loads_leaves_its_blocks_free_and_zero(asynchronous):
    Core(asynchronous, store=True).run("a", SECRET)
    core = Core(asynchronous, store=True)
    loading = core.add("a", SECRET)
    while loading.status == RequestStatus.WAITING:
        core.step()
    core.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    core.drain()
    assert (core.computed("a"), core.pool.get_num_free_blocks()) == (0, 16)
    assert not core.kv.any()


def test_loads_work_with_one_boundary_a_step(asynchronous):
    set_policy(ENV, batching="PerBoundary")
    for core in (Core(asynchronous, store=True), Core(asynchronous, store=True)):
        core.add("a", SECRET, "a", max_tokens=3)
        core.run("b", OTHER, "b", max_tokens=3)
    assert [(core.computed(name), core.tokens[name]) for name in "ab"] == [(7, [RIGHT] * 3)] * 2


def test_what_a_violation_spoiled_is_not_stored(asynchronous):
    core = Core(asynchronous, store=True)
    core.run("victim", SECRET, "acme")
    plant_once(core.worker, "a", core.holding(SECRET)[0])
    core.run("a", OTHER, "zephyr")
    assert Core(asynchronous, store=True).run("a", OTHER, "zephyr") == len(OTHER)


def test_a_purge_waits_for_a_save_that_is_still_on_its_way():
    core, sent = Core(False, store=True), threading.Event()
    core.worker.connector._mover._writer.submit(sent.wait)
    core.add("a", SECRET)
    while "a" not in core.endings:
        core.step()
    set_policy(ENV, generation=1)
    core.scheduler.answer("tick")
    core.step(2)
    held = core.scheduler.answer("tick")["staleHeld"]
    sent.set()
    assert (held, core.settle()["staleHeld"]) == (1, 0)


def test_nothing_is_saved_or_loaded_under_the_switch():
    Core(False, store=True).run("a", SECRET)
    set_policy(ENV, enabled=False)
    core = Core(False, store=True)
    assert (core.run("a", SECRET), core.run("b", OTHER)) == (len(SECRET), len(OTHER))
    assert saved(core) == 0


def test_saves_past_the_write_rate_are_dropped():
    set_policy(ENV, max_write_rate=1)
    core = Core(False, store=True)
    core.run("a", SECRET)
    core.run("b", OTHER)
    assert saved(core) == 1


def test_an_adapters_entries_are_its_own_and_go_by_its_hash_and_not_its_name():
    def computed(name, hashes):
        with mock.patch.dict(ENV, KVSEAL_ADAPTERS=json.dumps(hashes)):
            core = Core(False, store=True)
        core.scheduler.lora_config = SimpleNamespace(max_loras=1)
        made = request("a", SECRET)
        made.lora_request = name and SimpleNamespace(lora_name=name, lora_path=name, lora_int_id=1)
        core.submit(made)
        core.drain()
        return core.computed("a")

    one, other = {"legal": "1" * 64}, {"legal": "2" * 64}
    firsts = [computed(None, one), computed("legal", one), computed("legal", other)]
    assert (firsts, computed("legal", one)) == ([len(SECRET)] * 3, 5)
    assert [computed("unknown", one) for _ in range(2)] == [len(SECRET)] * 2


def test_a_request_with_more_than_tokens_stays_away_from_the_store():
    Core(False, store=True).run("a", SECRET)
    for name in ("mm_features", "prompt_embeds", "resumable", "nothing"):
        core, unknown = Core(False, store=True), request("a", SECRET)
        setattr(unknown, name, [SimpleNamespace(identifier="photo")])
        core.submit(unknown)
        while (found := core.scheduler.connector.get_num_new_matched_tokens(unknown, 0)[0]) is None:
            time.sleep(0.001)
        assert bool(found) == (name == "nothing")


def test_a_crash_would_log_no_salt_and_nothing_of_a_transfer():
    core = Core(False, store=True)
    core.run("a", SECRET)
    dumps = "".join(map(prepare_object_to_dump, core.steps))
    assert "Step(0 loads, 1 saves)" in dumps
    assert signed(ENV, "acme")[2:18] not in dumps


def test_a_spent_budget_still_saves_a_conversation_that_has_come_back():
    core = Core(False, store=True)
    planner = core.scheduler.connector._planner
    planner._budget._clock = lambda: planner._budget._filled_at
    # A burst is 24 blocks, of which a new conversation may have 3, and a first return 7 more.
    set_policy(ENV, max_write_rate=planner._stores[0][0].block_bytes // 5)
    counts = []
    for name, prompt in {"a": [*OTHER, *OTHER], "b": SECRET, "c": [*SECRET, *OTHER]}.items():
        core.run(name, prompt)
        counts.append(saved(core))
    assert counts == [3, 3, 7]
