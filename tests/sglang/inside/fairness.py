"""Fair shares, in SGLang's scheduler."""

from unittest import mock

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
from tests.sglang.inside.core import tokens


def as_busy(core):
    core.forget()
    core.prompt, core.answers, core.policy = tokens, core.sent, core.follow
    core.reads_one_prompt = True
    return core


@pytest.fixture
def busy(core, monkeypatch):
    def add_adapted(name, tenant, answer):
        """No adapter is loaded: the scheduler only asks whether a batch's would fit."""
        slots = mock.Mock(validate_lora_batch=lambda adapters: len(adapters) <= 1)
        runner = core.scheduler.tp_worker.model_runner
        monkeypatch.setattr(runner, "lora_manager", slots, raising=False)
        monkeypatch.setattr(core.scheduler, "enable_lora", True)
        core.add(name, tokens(2), tenant, answer)
        core._inbox[-1].lora_id = tenant

    core.add_adapted = add_adapted
    return as_busy(core)


@pytest.mark.parametrize("flood", FLOODS)
def test_a_stock_scheduler_keeps_a_quiet_tenant_behind_a_flood(stock, flood):
    assert steps_until_a_quiet_tenant_is_answered(as_busy(stock), flood) > 30


def test_all_that_waits_is_still_counted_for_an_autoscaler(busy):
    for number in range(20):
        busy.add(str(number), busy.prompt(2), "ab"[number % 2], 20)
    busy.step(6)
    assert (len(busy.scheduler.running_batch.reqs), len(busy.scheduler.waiting_queue)) == (8, 12)


def test_a_full_queue_does_not_end_a_request_that_gave_up_its_seat(busy, monkeypatch):
    for number in range(8):
        busy.add(str(number), busy.prompt(2), "flood", 12)
    busy.step(3)
    monkeypatch.setattr(busy.scheduler, "max_queued_requests", 1)
    busy.add("quiet", busy.prompt(2), "quiet", 1)
    busy.drain()
    assert next(iter(busy.endings)) == "quiet"
    assert set(busy.endings.values()) == {"length"}


def test_a_long_prompt_leaves_no_tokens_to_a_request_that_has_no_seat(busy):
    for name in "abcdefg":
        busy.add(name, busy.prompt(1), name, 6 + len(name))
    busy.step()
    busy.add("long", busy.prompt(96), "long", 1)
    busy.step(2)
    busy.add("late", busy.prompt(16), "late", 1)
    busy.drain()
    assert sum("long" in step for step in busy.steps) == 3
