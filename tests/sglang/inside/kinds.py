"""Each promise, for each kind of state. SGLang's scheduler, pools and draft worker are real."""

import asyncio
import re
import struct
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.engines.contract import Failed
from kvseal.engines.launch import self_test
from kvseal.engines.sglang import pool
from kvseal.engines.sglang.control import ANSWER_TOKENS
from kvseal.engines.sglang.offload import keys
from kvseal.engines.sglang.tracker import STOPPED
from tests.sglang.inside.checks import after, in_row
from tests.sglang.inside.core import tokens
from tests.sglang.inside.offload import on_host
from tests.sglang.inside.stand_in import REJECTED, WRONG, values_in
from tests.sglang.inside.tree import purge, retracting


def prompt_of(core, hits=2):
    return tokens(hits * core.grain + 3)


def holding(core, values):
    """The buffers in which any of these are."""
    return {name for name, layers in core.buffers.items() if values_in(layers) & set(values)}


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


def residue(core):
    """The buffers in which a tenant was given memory that held another's tokens."""
    theirs = set()
    for number in range(14):
        core.run(f"earlier {number}", prompt := tokens(200), "earlier", max_tokens=4)
        theirs.update(prompt)
    core.run("next", tokens(200), "next")
    return {name for name, values in core.found["next"].items() if values & theirs}


def test_a_prompt_gets_a_hit_in_its_own_boundary_and_in_no_other(kind):
    assert kind.run("first", prompt := prompt_of(kind), max_tokens=9) == 0
    assert kind.run("other", prompt, "zephyr", max_tokens=9) == 0
    assert kind.run("again", prompt, max_tokens=9) == 2 * kind.grain


def test_a_stock_core_gives_one_tenant_anothers_hit(stock_kind):
    stock_kind.run("first", prompt := prompt_of(stock_kind), salt=None)
    assert stock_kind.run("other", prompt, salt=None) == 2 * stock_kind.grain


def test_every_buffer_is_zero_before_its_next_owner_has_it(kind):
    assert residue(kind) == set()


def test_a_stock_core_leaves_a_tenants_tokens_in_every_buffer(stock_kind):
    assert residue(stock_kind) == stock_kind.buffers.keys()


@pytest.mark.parametrize(
    "end", [lambda core: core.tick(3601), lambda core: purge(core, "acme")], ids=["expiry", "purge"]
)
def test_an_idle_core_zeroes_every_buffer(kind, end):
    kind.run("first", prompt := prompt_of(kind), max_tokens=9)
    assert holding(kind, prompt) == kind.buffers.keys()
    end(kind)
    kind.step(2)
    assert kind.held() == set()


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
def test_a_hit_from_the_store_fills_every_buffer_and_only_in_its_own_boundary(kind):
    kind.run("first", prompt := prompt_of(kind), max_tokens=9)
    kind.tick(3601)
    kind.step(2)
    assert kind.held() == set()
    assert kind.run("other", prompt, "zephyr") == 0
    assert kind.run("again", prompt, max_tokens=9) == 2 * kind.grain
    kind.step_until(lambda: not on_host(kind))


@pytest.mark.having("store")
def test_a_page_that_any_pool_lacks_is_computed_afresh_and_saved_again(kind):
    kind.follow(scrub="Immediate")
    for name, stored in kind.scheduler._storage._pools.items():
        with mock.patch.object(stored, "save", lambda _, prompts, __: [True] * len(prompts)):
            kind.run(f"{name} first", prompt := prompt_of(kind))
        assert kind.run(f"{name} afresh", prompt) == 0
        assert kind.run(f"{name} again", prompt) == 2 * kind.grain


@pytest.mark.having("store", "drafts")
def test_a_rejected_guess_is_never_stored(kind):
    entries, stored, drafted = kind.scheduler._storage._entries, [], set()

    def put_many(items, put=entries.put_many):
        stored.extend(bytes(payload) for _, payload in items)
        return put(items)

    with mock.patch.object(entries, "put_many", put_many):
        kind.add("first", prompt := prompt_of(kind), max_tokens=2 * kind.grain)
        kind.step_until(lambda: drafted.update(kind.held()) or "first" in kind.endings)
        kind.drain()
    assert REJECTED in drafted
    assert not any(struct.pack("f", REJECTED) * 2 in one for one in stored)
    kind.follow(scrub="Immediate")
    assert kind.run("next turn", prompt + kind.sent["first"]) == 4 * kind.grain


@pytest.mark.having("store", "bigrams")
def test_a_drafts_page_is_not_loaded_for_a_prompt_that_goes_on_otherwise(kind):
    kind.follow(scrub="Immediate")
    kind.run("first", prompt := prompt_of(kind))
    assert kind.run("other end", prompt[:-3] + tokens(3)) == kind.grain


@pytest.mark.having("store")
def test_the_pages_of_a_prompt_are_saved_under_the_names_that_the_budget_expects(kind):
    storage, names = kind.scheduler._storage, []
    with mock.patch.object(storage.returning, "returns", lambda saved: names.extend(saved) or 0):
        kind.run("first", prompt_of(kind))
    size, ahead = kind.scheduler.page_size, storage.returning._ahead
    assert set(names) == set(keys.of_prompt(kind.requests["first"], size, ahead))


# The self-test


class Control:
    longest_prompt = 500

    def __init__(self, core):
        self._core = core

    async def ask(self, call):
        return [self._core.ask(call)]

    async def send(self, _, prompt, salt):
        name = str(len(self._core.prompts))
        self._core.add(name, prompt, salt=salt, max_tokens=ANSWER_TOKENS)
        self._core.drain()
        return self._core.requests[name].cached_tokens

    async def self_test(self):
        (attached,) = await self_test.attach(self)
        assert attached.caches
        await self_test.run(self, Pod.from_env(), attached)


def test_the_self_test_passes_and_decodes(kind):
    asyncio.run(Control(kind).self_test())
    assert kind.steps.count(["0"]) >= 2


def test_the_self_test_fails_if_it_finds_no_data_in_one_of_the_pools(kind):
    """As it would if the model wrote to other tensors than those that kvseal zeroes."""
    guard, unseen = kind.scheduler._steps.guard, []

    def begin(plan, begin=guard.begin):
        for layer in unseen if any(one.witness for one in plan.changes.values()) else ():
            layer.zero_()
        begin(plan)

    for part in ("keys|latents", "index", "draft", "recurrent|convolution"):
        guard._witnessed.clear()
        unseen = [one for name, its in kind.buffers.items() if re.match(part, name) for one in its]
        if unseen:
            with mock.patch.object(guard, "begin", begin), pytest.raises(Failed, match="not see"):
                asyncio.run(Control(kind).self_test())


# Faults


@pytest.mark.faults
def test_anothers_slot_stops_that_request_alone(kind, architecture):
    places = {"its prefix": ("prepare_for_extend", 0), "its own part": ("prepare_for_decode", -1)}
    if architecture.drafts:
        places["where it drafts"] = ("prepare_for_decode", 2)
    for where, (when, offset) in places.items():
        kind.forget()
        kind.run("victim", theirs := prompt_of(kind, 1), "victim")
        kind.run("earlier", own := prompt_of(kind, 1))
        with after(when, in_row(offset and len(own) + offset)(kind.slot_of(theirs[0]))):
            kind.add("reader", own, max_tokens=20)
            kind.drain()
        assert kind.endings["reader"] == STOPPED, where
        assert not kind.read["reader"] & set(theirs), where
        assert WRONG not in kind.sent["reader"], where
        kind.run("victim again", theirs, "victim")


def misled_state(core, meddle):
    """The reader has a hit of its own, and is led to the victim's state. Returns that state."""
    core.forget()
    core.run("victim", theirs := prompt_of(core, 1), "victim")
    core.run("earlier", own := prompt_of(core, 1))
    state = theirs[core.grain - 1]
    slot = int((core.buffers["recurrent"][0].flatten(1)[:, 0] == state).nonzero()[0])
    with after("prepare_for_extend", lambda batch, at, _: meddle(batch, batch.reqs[at], slot)):
        core.add("reader", own + tokens(core.grain), max_tokens=3)
        core.drain()
    return theirs, state


def in_table(name):
    def plant(batch, request, slot):
        getattr(batch.req_to_token_pool, name)[request.kv.req_pool_idx] = slot

    return plant


STATE_PLANTS = {
    "the state that it starts from": lambda batch, _, slot: batch.mamba_cow_src_indices.fill_(slot),
    "its working slot": in_table("req_index_to_mamba_index_mapping"),
    "its checkpoints' slots": in_table("req_index_to_mamba_ping_pong_track_buffer_mapping"),
    "where its checkpoint goes": lambda batch, _, slot: batch.mamba_track_indices.fill_(slot),
}


@pytest.mark.faults
@pytest.mark.having("recurs")
def test_anothers_state_stops_that_request_alone(kind):
    for where, plant in STATE_PLANTS.items():
        theirs, state = misled_state(kind, plant)
        assert kind.endings["reader"] == STOPPED, where
        assert state not in kind.read["reader"], where
        kind.run("victim again", theirs, "victim")


@pytest.mark.faults
@pytest.mark.having("recurs")
def test_a_stock_core_starts_from_anothers_state(stock_kind):
    _, state = misled_state(stock_kind, STATE_PLANTS["the state that it starts from"])
    assert state in stock_kind.read["reader"]
