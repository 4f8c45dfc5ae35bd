"""When blocks are zeroed, and how steps are shared, under a policy that changes."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.request import RequestStatus

from kvseal import Keyring
from kvseal.core.policy import TenantPolicy
from kvseal.engines.vllm import finish_reasons
from tests.vllm.inside.core import BLOCK, ENV, RIGHT, Core, request
from tests.vllm.inside.isolation import OTHER, SECRET
from tests.vllm.mounts import salt_of, set_policy

WHOLE, TAIL = SECRET[: 2 * BLOCK], SECRET[2 * BLOCK :]


def test_a_finished_requests_whole_blocks_stay_cached_and_its_tail_is_zeroed(asynchronous):
    for sealed in (False, True):
        core = Core(asynchronous, sealed=sealed)
        core.run("a", SECRET)
        assert (len(core.holding(WHOLE)), len(core.holding(TAIL))) == (2, 0 if sealed else 1)
        assert core.run("b", SECRET) == len(TAIL)


def test_a_block_is_zeroed_before_another_boundary_is_given_it(asynchronous):
    for sealed in (False, True):
        core = Core(asynchronous, sealed=sealed, blocks=4)
        core.run("a", SECRET, "acme")
        core.add("b", OTHER[: 2 * BLOCK + 1], "zephyr")
        core.step()
        assert bool(core.holding(SECRET)) == (not sealed)


def test_zeroed_blocks_are_used_before_those_that_are_still_cached():
    core = Core(False, blocks=6)
    core.run("kept", SECRET, "acme")
    core.run("purged", OTHER, "zephyr")
    set_policy(ENV, tenants={"zephyr": TenantPolicy(generation=1)})
    core.settle()
    core.run("new", OTHER, "third")
    assert core.run("again", SECRET, "acme") == len(TAIL)


def test_an_abort_zeroes_what_the_request_alone_wrote_and_keeps_what_it_hit(asynchronous):
    core = Core(asynchronous)
    core.run("first", SECRET)
    core.add("aborted", [*WHOLE, *OTHER], max_tokens=50)
    core.step(3)
    core.scheduler.finish_requests(["aborted"], RequestStatus.FINISHED_ABORTED)
    core.drain()
    assert (len(core.holding(WHOLE)), core.holding(OTHER)) == (2, [])


def test_a_stop_string_is_not_taken_for_an_abort():
    core = Core(False)
    core.add("stopped", SECRET, max_tokens=50)
    core.step(3)
    processed = SimpleNamespace(reqs_to_abort=["stopped"])
    aborts = finish_reasons.note_stop_strings(lambda: processed).reqs_to_abort
    core.scheduler.finish_requests(aborts, RequestStatus.FINISHED_ABORTED)
    assert core.run("again", SECRET) == len(TAIL)


def test_a_preempted_requests_blocks_are_zeroed_and_it_still_ends_well(asynchronous):
    for sealed in (False, True):
        core = Core(asynchronous, sealed=sealed, blocks=7)
        core.add("first", OTHER, "zephyr", max_tokens=BLOCK + 5)
        core.add("second", SECRET, "acme", max_tokens=BLOCK + 5)
        while not any(step.preempted_req_ids for step in core.steps):
            core.step()
        assert bool(core.holding(SECRET)) == (not sealed)
        core.drain()
        assert core.tokens["second"] == [RIGHT] * (BLOCK + 5)


def test_immediate_zeroes_a_block_with_its_last_reference_and_not_before(asynchronous):
    set_policy(ENV, scrub="Immediate")
    core = Core(asynchronous)
    core.add("long", SECRET, max_tokens=20)
    core.step(2)
    core.add("short", SECRET)
    core.step(5)
    assert (core.computed("short"), len(core.holding(WHOLE))) == (len(TAIL), 2)
    core.drain()
    assert core.tokens["long"] == [RIGHT] * 20
    assert not core.kv.any()


def test_a_purge_waits_for_work_in_flight_and_says_so(asynchronous):
    core = Core(asynchronous)
    core.run("idle", OTHER)
    core.add("busy", SECRET, max_tokens=10)
    core.step(2)
    digest = set_policy(ENV, generation=1).digest
    status = {"policy": digest, "staleCached": 2, "staleHeld": 3, "blocksPurged": 0}
    label = salt_of(ENV, "acme").tenant_label
    status |= {"staleHeldByTenant": {label: 3}, "blocksPurgedByTenant": {}, "fault": None}
    assert core.scheduler.answer("tick") == status
    core.step(3)
    status |= {"staleCached": 0, "blocksPurged": 2, "blocksPurgedByTenant": {label: 2}}
    assert core.scheduler.answer("tick") == status
    status |= {"staleHeld": 0, "staleHeldByTenant": {}}
    assert core.settle() == status | {"blocksPurged": 5, "blocksPurgedByTenant": {label: 5}}
    assert core.tokens["busy"] == [RIGHT] * 10
    assert not core.kv.any()


def test_the_switch_stops_hits_at_once_even_on_blocks_in_use_and_fails_nobody(asynchronous):
    core = Core(asynchronous)
    core.add("before", SECRET, max_tokens=20)
    core.step(2)
    set_policy(ENV, enabled=False)
    core.add("one", SECRET)
    assert core.run("other", SECRET) == core.computed("one") == len(SECRET)
    assert set(core.endings.values()) == {"length"}
    assert not core.kv.any()
    set_policy(ENV)
    assert [core.run(name, SECRET) for name in "ab"] == [len(SECRET), len(TAIL)]


def test_requests_under_the_switch_do_not_keep_it_from_being_confirmed():
    set_policy(ENV, enabled=False)
    core = Core(False)
    core.add("a", SECRET, max_tokens=20)
    core.step(2)
    assert core.scheduler.answer("tick")["staleHeld"] == 0


def test_a_rotation_keeps_the_cache_and_a_new_identity_key_empties_it():
    core = Core(False)
    core.run("a", SECRET)
    Keyring.load(ENV["KVSEAL_KEYRING"]).rotated().retired().save(ENV["KVSEAL_KEYRING"])
    core.settle()
    assert core.run("b", SECRET) == len(TAIL)
    Keyring.generate().save(ENV["KVSEAL_KEYRING"])
    assert core.settle()["blocksPurged"] == 2
    assert not core.kv.any()


def test_a_request_that_a_new_identity_key_overtakes_is_answered_and_leaves_nothing():
    core = Core(False)
    core.run("a", SECRET)
    late = request("b", SECRET)
    Keyring.generate().save(ENV["KVSEAL_KEYRING"])
    core.submit(late)
    core.settle()
    assert (core.tokens["b"], core.computed("b")) == ([RIGHT], len(SECRET))
    assert not core.kv.any()


def test_a_damaged_policy_empties_the_cache_and_is_never_reported_as_applied():
    core = Core(False)
    core.run("a", SECRET)
    late = request("b", SECRET)
    Path(ENV["KVSEAL_POLICY"]).write_text("{")
    core.submit(late)
    assert core.settle()["policy"] == ""
    assert core.endings["b"] == "error"
    assert not core.kv.any()


def boundaries_by_step(core):
    return [{name[0] for name in step.num_scheduled_tokens} for step in core.steps]


def test_per_boundary_never_mixes_boundaries_in_a_step_and_gives_each_its_share(asynchronous):
    for batching in ("Shared", "PerBoundary"):
        set_policy(ENV, batching=batching)
        core = Core(asynchronous)
        for name in ("a1", "a2", "a3", "b1", "c1"):
            core.add(name, SECRET[:9], name[0], max_tokens=10)
        core.drain()
        assert max(map(len, boundaries_by_step(core))) == (3 if batching == "Shared" else 1)
    assert boundaries_by_step(core)[:6] == [{"a"}, {"b"}, {"c"}] * 2
    assert list(core.tokens.values()) == [[RIGHT] * 10] * 5


def test_per_boundary_does_not_let_a_stream_of_small_requests_starve_a_large_one(asynchronous):
    set_policy(ENV, batching="PerBoundary")
    core = Core(asynchronous, blocks=9)
    for turn in range(120):
        core.add(f"a{turn}", SECRET[:9], "a", max_tokens=4)
        if turn == 10:
            core.add("b", range(100, 100 + 7 * BLOCK + 1), "b")
        core.step()
    assert core.tokens["b"] == [RIGHT]
    assert max(map(len, boundaries_by_step(core))) == 1


def test_per_boundary_can_preempt_another_boundarys_request(asynchronous):
    set_policy(ENV, batching="PerBoundary")
    core = Core(asynchronous, blocks=7)
    core.add("a", OTHER, "a", max_tokens=2 * BLOCK)
    core.run("b", SECRET, "b", max_tokens=2 * BLOCK)
    assert any(step.preempted_req_ids for step in core.steps)
    assert list(core.tokens.values()) == [[RIGHT] * 2 * BLOCK] * 2


def test_a_request_that_vllm_lets_into_anothers_step_is_stopped():
    set_policy(ENV, batching="PerBoundary")
    core = Core(False)
    core.add("a", SECRET, "a")
    with mock.patch.object(core.scheduler._batching, "may_start", return_value=True):
        core.run("b", OTHER, "b")
    assert core.endings == {"a": "length", "b": "error"}


def test_a_return_to_shared_batching_finds_no_more_adapters_running_than_fit():
    set_policy(ENV, batching="PerBoundary")
    core = Core(False)
    core.scheduler.lora_config = SimpleNamespace(max_loras=1)
    for number, name in enumerate("ab", 1):
        adapted = request(name, SECRET[:9], name, max_tokens=10)
        adapted.lora_request = SimpleNamespace(lora_int_id=number, lora_name=name, lora_path=name)
        core.submit(adapted)
    core.step(4)
    set_policy(ENV)
    core.settle()
    assert list(core.tokens.values()) == [[RIGHT] * 10] * 2


def test_the_encoders_cache_is_shared_within_a_boundary_alone_and_keeps_nothing_unused():
    for sealed in (False, True):
        core = Core(False, sealed=sealed)
        cache = core.scheduler.encoder_cache_manager = EncoderCacheManager(100)
        requests = [request(name, SECRET, name[0]) for name in ("a1", "a2", "b")]
        for one in requests:
            position = SimpleNamespace(get_num_embeds=lambda: 10)
            one.mm_features = [SimpleNamespace(identifier="photo", mm_position=position)]
            core.submit(one)
        cache.allocate(requests[0], 0)
        assert [cache.check_and_update_cache(one, 0) for one in requests[1:]] == [True, not sealed]
        core.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        core.drain()
        assert len(core.steps[0].free_encoder_mm_hashes) == sealed
    assert (cache.cached, cache.num_free_slots) == ({}, 100)
