"""Each kind of state, in SGLang's own pools: the shared suite, and SGLang's own ways."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kvseal.core.errors import ConfigError
from kvseal.engines.sglang import pool
from kvseal.engines.sglang.offload import keys
from kvseal.engines.sglang.tracker import STOPPED
from tests.conformance.kinds import Kinds
from tests.sglang.inside.architectures import GEMMA, Architecture
from tests.sglang.inside.core import tokens
from tests.sglang.inside.tree import retracting

LEAST_STAGING = Architecture(GEMMA, ("--hicache-ratio=0.01",), grain=16)


class TestKinds(Kinds):
    pass


def relayed(core):
    """Whether a draft has left something in each table that hands on from step to step.

    That is while a request runs, and then when it has ended.
    """
    core.add("first", tokens(9), max_tokens=30)
    core.step(3)
    tables, row = core.scheduler.future_map, core.requests["first"].kv.req_pool_idx
    parts = [tables.hidden_states_buf[row], tables.topk_p_buf[row], *core.models[0].scratch]
    meanwhile = {bool(one.any()) for one in parts}
    core.drain()
    return meanwhile, {bool(one.any()) for one in parts}


@pytest.mark.parametrize("batching", ["Shared", "PerBoundary"])
def test_tenants_that_overflow_the_pool_and_are_retracted_all_get_their_own_answers(kind, batching):
    kind.follow(batching=batching)
    with retracting():
        for name in ("a1", "z1", "a2", "o1", "z2"):
            kind.add(name, tokens(150), name[0], max_tokens=45)
        kind.drain()
    assert all(map(kind.is_sound, kind.prompts))
    assert any(one.retraction_count for one in kind.requests.values())
    most = max(len({name[0] for name in step}) for step in kind.steps)
    assert (most == 1) == (batching == "PerBoundary")


def test_an_idle_data_parallel_group_takes_an_empty_step_beside_anothers(kind):
    kind.run("last", tokens(9))
    kind.scheduler._steps.check(kind.scheduler.dp_attn_adapter.get_idle_batch())
    kind.scheduler._steps.confirm()


@pytest.mark.having("drafts", "overlaps")
def test_what_a_draft_hands_from_step_to_step_is_zeroed_when_its_request_ends(kind):
    assert relayed(kind) == ({True}, {False})


@pytest.mark.having("drafts", "overlaps")
def test_a_stock_core_keeps_what_a_draft_handed_on(stock_kind):
    assert relayed(stock_kind) == ({True}, {True})


@pytest.mark.having("recurs")
def test_kernels_that_keep_a_state_outside_its_slot_are_refused(stock_kind):
    runner, speculator = (
        stock_kind.scheduler.tp_worker.model_runner,
        stock_kind.scheduler.draft_worker,
    )
    pool.find(runner, speculator)
    kernels = SimpleNamespace(accept_count=torch.zeros(4, dtype=torch.int32))
    for change in (
        mock.patch.object(runner.attn_backend, "linear_attn_backend", kernels, create=True),
        mock.patch.object(runner.req_to_token_pool.state, "own_state", object()),
    ):
        with change, pytest.raises(ConfigError, match="outside its slot"):
            pool.find(runner, speculator)


@pytest.mark.having("drafts")
def test_a_buffer_of_a_drafts_that_nobody_has_reviewed_stops_the_start_by_name(stock_kind):
    runner, speculator = (
        stock_kind.scheduler.tp_worker.model_runner,
        stock_kind.scheduler.draft_worker,
    )
    draft = speculator.draft_worker.draft_runner
    holders = {"speculator": speculator, "drafter": speculator.draft_worker, "draft_runner": draft}
    for name, holder in (holders | {"draft_pool": draft.token_to_kv_pool}).items():
        with (
            mock.patch.object(holder, "ring", torch.ones(4), create=True),
            pytest.raises(ConfigError, match=f"holds {name}.ring"),
        ):
            pool.find(runner, speculator)


# The store


@pytest.mark.having("store")
def test_a_page_that_any_pool_lacks_is_computed_afresh_and_saved_again(kind):
    kind.follow(scrub="Immediate")
    for name, stored in kind.scheduler._storage._pools.items():
        with mock.patch.object(stored, "save", lambda _, prompts, __: [True] * len(prompts)):
            kind.run(f"{name} first", prompt := kind.prompt())
        assert kind.run(f"{name} afresh", prompt) == 0
        assert kind.run(f"{name} again", prompt) == 2 * kind.grain


@pytest.mark.having("store")
def test_the_pages_of_a_prompt_are_saved_under_the_names_that_the_budget_expects(kind):
    storage, names = kind.scheduler._storage, []
    with mock.patch.object(storage.returning, "returns", lambda saved: names.extend(saved) or 0):
        kind.run("first", kind.prompt())
    size, ahead = kind.scheduler.page_size, storage.returning._ahead
    assert set(names) == set(keys.of_prompt(kind.requests["first"], size, ahead))


@pytest.mark.having("store", "drafts")
def test_whole_pages_of_an_answer_are_stored_with_none_of_the_rejected_guesses(kind):
    with kind.guessing():
        kind.run("first", prompt := kind.prompt(), max_tokens=2 * kind.grain)
    kind.follow(scrub="Immediate")
    assert kind.run("next turn", prompt + kind.sent["first"]) == 4 * kind.grain


@pytest.mark.faults
@pytest.mark.having("store", "has_other_ids")
def test_a_load_into_a_window_or_state_that_is_in_use_stops_its_holder(kind):
    scheduler, tracker = kind.scheduler, kind.scheduler._tracker
    scheduler.supervisor.violated = False  # or nothing would be saved
    kind.follow(scrub="Immediate")
    kind.run("first", theirs := kind.prompt())
    kind.add("holder", tokens(5), "zephyr", max_tokens=60)
    kind.step_until(lambda: len(kind.sent["holder"]) >= 2)
    if (held := kind.requests["holder"].kv.mamba_pool_idx) is None:
        mapping = scheduler.token_to_kv_pool_allocator.full_to_swa_index_mapping
        held = mapping[kind.slots("holder")[0]] + torch.arange(kind.page)

    def mislead_and_note(loads, note=tracker.note_loads):
        [*_, last] = (one for one in loads[0].pool_transfers if one.name in ("swa", "mamba"))
        last.device_indices = last.device_indices.clone()
        last.device_indices[: held.numel()] = held
        note(loads)

    # However long the store takes, the holder does not end.
    with (
        mock.patch.object(scheduler, "update_running_batch", return_value=None),
        mock.patch.object(tracker, "note_loads", mislead_and_note),
    ):
        kind.add("loaded", theirs)
        kind.step_until(lambda: "loaded" in kind.endings)
    kind.drain()
    assert kind.endings["holder"] == STOPPED
    assert not kind.read["holder"] & set(theirs)


# Windows


@pytest.mark.having("has_window_pool")
def test_window_layers_give_up_the_pages_that_their_window_has_left(kind):
    ledgers = kind.scheduler.supervisor.ledger.spaces
    kind.add("long", tokens(9), max_tokens=170)
    kind.step_until(lambda: len(kind.sent["long"]) > 150)
    kind.tick()
    assert ledgers["windows"].states()["pinned"] < ledgers["kv"].states()["pinned"] - 4
    kind.drain()
    assert kind.is_sound("long")


@pytest.mark.having("has_window_pool", "store")
@pytest.mark.parametrize("is_in_use", [False, True])
@pytest.mark.parametrize("source", ["a request", "the store"])
def test_a_node_that_has_lost_its_window_regains_it(kind, is_in_use, source):
    """A request that computes it gives the node its other pages too, unless those are in use."""
    storage, ledgers = kind.scheduler._storage, kind.scheduler.supervisor.ledger.spaces
    kind.run("long", prompt := tokens(120))
    if is_in_use:
        kind.add("user", prompt, max_tokens=30)
        kind.step_until(lambda: kind.sent["user"])
    kind.evict_windows(4 * kind.page)
    finds = storage.batch_exists if source == "the store" else lambda *_: 0
    with mock.patch.object(storage, "batch_exists", finds):
        assert kind.run("short", prompt[:50]) == 48 * (source == "the store")
        assert (kind.run("again", prompt[:50]), kind.run("long again", prompt)) == (48, 112)
    assert [one.states()["pinned"] for one in ledgers.values()] == [0, 0]
    assert all(map(kind.is_sound, kind.prompts))


@pytest.mark.parametrize("architecture", [LEAST_STAGING], ids=["Gemma"])
def test_the_host_has_room_for_two_windows_however_small_its_share(kind):
    kind.follow(scrub="Immediate")
    kind.run("first", prompt := kind.prompt())
    assert kind.run("again", prompt) == 2 * kind.grain
