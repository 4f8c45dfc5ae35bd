"""The radix tree's nodes, through splits, evictions, retractions and purges."""

import contextlib
import random
from unittest import mock

import pytest
from sglang.srt.managers import scheduler

from kvseal import Keyring
from kvseal.core.policy import TenantPolicy
from tests.sglang.inside.core import ENV, tokens
from tests.sglang.inside.stand_in import RIGHT
from tests.vllm.mounts import signed


def purge(core, tenant, generation=1):
    core.follow(tenants={tenant: TenantPolicy(generation=generation)})


def retracting():
    """SGLang's own switch, which retracts a request every third step."""
    return mock.patch.object(scheduler, "TEST_RETRACT", True)


def test_a_request_that_a_new_identity_key_overtakes_is_answered_and_leaves_nothing(core):
    core.run("first", prompt := tokens(9), salt=(salt := signed(ENV, "acme")))
    Keyring.generate().save(ENV["KVSEAL_KEYRING"])
    core.follow()
    assert core.run("late", prompt, salt=salt) == 0
    assert core.held() == set()


def test_both_halves_of_a_split_node_stay_their_boundarys(core):
    head, first, second = tokens(8), tokens(8), tokens(8)
    core.run("first", head + first + [1])
    assert core.run("second", head + second + [1]) == 8
    assert core.run("again", head + first + [2]) == 16
    assert core.run("other", [*head, 1], "zephyr") == 0
    purge(core, "zephyr")
    core.step(2)
    assert core.held() >= {*head, *first, *second}
    purge(core, "acme")
    core.step(2)
    assert core.held() == set()


def test_the_used_half_of_a_split_node_outlives_the_other(core):
    head, tail = tokens(8), tokens(8)
    core.run("whole", head + tail + [1])
    core.tick(3000)
    core.run("part", [*head, 1])
    core.tick(1000)
    assert core.held() & {*head, *tail} == set(head)
    assert core.run("again", head + tail + [1]) == 8


def test_a_node_in_use_does_not_expire(core):
    core.run("first", prompt := tokens(9))
    core.add("long", prompt, max_tokens=8)
    core.step(2)
    core.tick(4000)
    core.drain()
    assert core.is_sound("long")
    assert core.run("later", prompt) == 8


def found_in_reused_pages(core):
    """Of one tenant's tokens, in the pages that another's request has been given."""
    core.run("first", first := tokens(240))
    core.add("next", tokens(201), "zephyr", max_tokens=2)
    core.step(7)
    pages = core.slots("next")[:201] // core.page
    found = core.kv[0].unflatten(0, (-1, core.page))[pages].unique().tolist()
    core.drain()
    assert core.is_sound("next")
    return set(found) & set(first)


def test_an_evicted_node_is_zeroed_before_its_pages_are_used_again(core):
    assert not found_in_reused_pages(core)


def test_a_stock_core_gives_out_pages_that_hold_anothers_tokens(stock):
    assert found_in_reused_pages(stock)


def test_immediate_zeroes_a_node_when_its_count_reaches_zero_and_no_sooner(core):
    core.follow(scrub="Immediate")
    shared, short, long = tokens(8), tokens(5), tokens(5)
    core.add("short", shared + short, max_tokens=6)
    core.step(3)
    core.add("long", shared + long, max_tokens=20)
    core.step_until(lambda: "short" in core.endings)
    core.step(2)
    assert core.requests["long"].cached_tokens == 8
    assert core.held() == {*shared, *long, RIGHT}
    core.drain()
    assert core.is_sound("long")
    assert core.held() == set()


def test_immediate_gives_no_hit_to_a_request_that_comes_just_after(core):
    core.follow(scrub="Immediate")
    core.add("first", prompt := tokens(17), max_tokens=4)
    core.step_until(lambda: "first" in core.endings)
    assert core.run("next", prompt) == 0


def test_immediate_spares_the_earlier_chunks_of_a_long_prompt(core):
    core.follow(scrub="Immediate")
    core.run("long", tokens(100), max_tokens=3)
    assert len(core.steps) > 4
    assert core.held() == set()


def retract_one(core):
    """Returns the prompt of the request that was retracted, while it still waits."""
    for name in ("one", "two"):
        core.add(name, tokens(9), name, max_tokens=12)
    with retracting():
        while not (gone := [one for one in core.requests.values() if one.is_retracted]):
            core.step()
    with mock.patch.object(core.scheduler, "waiting_queue", []):
        core.step(2)
    return core.prompts[gone[0].rid]


def test_what_a_retracted_request_wrote_is_zeroed_and_it_still_ends_well(core):
    assert not set(retract_one(core)) & core.held()
    core.drain()
    assert core.is_sound("one")
    assert core.is_sound("two")


def test_a_stock_core_keeps_what_a_retracted_request_wrote(stock):
    assert set(retract_one(stock)) & stock.held()
    stock.drain()


def test_a_purged_node_in_use_is_never_hit_and_is_zeroed_once_free(core):
    core.add("long", prompt := tokens(17), max_tokens=20)
    core.step(3)
    core.follow(enabled=False)
    core.tick()
    assert core.tick()["staleHeld"] > 0
    core.follow()
    core.add("next", prompt, max_tokens=2)
    core.step(6)
    assert core.requests["next"].cached_tokens == 0
    core.drain()
    assert core.is_sound("long")
    assert core.tick()["staleHeld"] == 0


def test_a_purge_in_the_middle_of_a_long_prompt_leaves_none_of_it(core):
    core.add("long", tokens(120), max_tokens=3)
    core.step(2)
    purge(core, "acme")
    core.drain()
    assert core.is_sound("long")
    assert core.held() == set()


def test_a_request_that_waited_through_a_purge_hits_nothing_and_leaves_nothing(core):
    core.run("first", prompt := tokens(17))
    core.add("waiting", prompt)
    purge(core, "acme")
    core.drain()
    assert core.requests["waiting"].cached_tokens == 0
    assert core.held() == set()


def test_with_the_switch_off_a_request_hits_not_even_one_that_is_running(core):
    core.follow(enabled=False)
    core.add("long", prompt := tokens(17), max_tokens=20)
    core.step(3)
    assert core.run("next", prompt) == 0


def test_sglangs_own_flush_is_refused(core):
    core.run("first", prompt := tokens(9))
    assert not core.scheduler.flush_cache()
    assert core.run("again", prompt) == 8


def test_a_stock_core_leaves_a_flushed_prompt_in_host_memory(stock_with_hicache):
    stock_with_hicache.run("first", prompt := tokens(8))
    assert stock_with_hicache.scheduler.flush_cache()
    host = stock_with_hicache.scheduler.tree_cache.cache_controller.mem_pool_host
    assert set(host.kv_buffer.unique().tolist()) >= set(prompt)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.wide) for n in (1, 2, 3))])
def test_no_history_mixes_tenants_or_leaves_a_purged_token(core, seed):
    chance = random.Random(seed)
    tenants = {name: tokens(48) for name in ("acme", "zephyr", "orbit")}
    generations, aborted, purged = dict.fromkeys(tenants, 0), set(), set()
    policy = {}
    for number in range(60):
        tenant, name = chance.choice(list(tenants)), f"{number:02}"
        match chance.choices(["add", "abort", "purge", "policy", "time"], [12, 2, 1, 1, 1])[0]:
            case "add":
                prompt = tenants[tenant][: chance.randrange(48)] + tokens(chance.randrange(1, 20))
                salt = signed(ENV, tenant, generation=generations[tenant])
                core.add(name, prompt, max_tokens=chance.randrange(1, 20), salt=salt)
            case "abort" if core.prompts:
                aborted.add(name := chance.choice(list(core.prompts)[-4:]))
                core.abort(name)
            case "purge":
                generations[tenant] += 1
                purged.update(tenants[tenant])
                tenants[tenant] = tokens(48)
            case "policy":
                policy["enabled"] = chance.random() < 0.8
                policy["scrub"] = chance.choice(["Deferred", "Immediate"])
                policy["batching"] = chance.choice(["Shared", "PerBoundary"])
            case "time":
                core.tick(2000)
        by_name = {name: TenantPolicy(generation=now) for name, now in generations.items()}
        core.follow(tenants=by_name, **policy)
        with retracting() if chance.random() < 0.2 else contextlib.nullcontext():
            core.step(chance.randrange(1, 4))
    core.drain()
    assert all(core.is_sound(name) for name in core.prompts.keys() - aborted)
    assert not core.held() & purged
    assert core.tick()["fault"] is None
