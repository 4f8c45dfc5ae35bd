"""Fair shares, in vLLM's scheduler."""

import functools
import itertools
from types import SimpleNamespace

import pytest

from tests.conformance.fairness import (  # noqa: F401
    FLOODS,
    steps_until_a_quiet_tenant_is_answered,
    test_a_flood_cannot_keep_an_adapters_slot_from_another_tenant,
    test_a_quiet_tenant_is_answered_within_five_steps_of_a_flood,
    test_a_quiet_tenants_stream_goes_on_while_another_sends_long_prompts,
    test_a_request_too_big_to_fit_keeps_no_quiet_tenant_waiting,
    test_a_tenant_gains_nothing_by_splitting_into_sessions,
    test_two_floods_are_served_by_their_weights,
)
from tests.vllm.inside.core import BLOCK, ENV, RIGHT, Core, request
from tests.vllm.mounts import set_policy


def busy_core(asynchronous, **more):
    core = Core(asynchronous, blocks=13, scheduler_config__max_num_batched_tokens=BLOCK, **more)
    unused = itertools.count(100)
    core.prompt = lambda length: list(itertools.islice(unused, length))
    core.answers, core.policy = core.tokens, functools.partial(set_policy, ENV)
    core.reads_one_prompt, core.add_adapted = False, functools.partial(add_adapted, core)
    return core


def add_adapted(core, name, tenant, answer, prompt=2):
    core.scheduler.lora_config = SimpleNamespace(max_loras=1)
    made = request(name, core.prompt(prompt), tenant, answer)
    made.lora_request = SimpleNamespace(lora_int_id=ord(tenant[0]), lora_name=tenant, lora_path="")
    core.submit(made)


@pytest.fixture
def busy(asynchronous):
    return busy_core(asynchronous)


@pytest.mark.parametrize("flood", FLOODS)
def test_a_stock_scheduler_keeps_a_quiet_tenant_behind_a_flood(flood):
    assert steps_until_a_quiet_tenant_is_answered(busy_core(True, sealed=False), flood) > 30


def test_all_that_waits_is_still_counted_for_an_autoscaler(busy):
    for number in range(20):
        busy.add(str(number), busy.prompt(2), "ab"[number % 2], 20)
    busy.step(4)
    assert busy.scheduler.get_request_counts() == (8, 12)
    assert not busy.scheduler.deferred_waiting


def test_a_long_prompt_that_gives_way_keeps_its_adapters_slot(busy):
    busy.add_adapted("long", "a", 1, prompt=200)
    busy.step(2)
    busy.add_adapted("short", "b", 9)
    busy.drain()
    assert busy.answers == {"long": [RIGHT], "short": [RIGHT] * 9}
