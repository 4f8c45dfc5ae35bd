"""Fair shares, in SGLang's scheduler."""

import pytest

from tests.conformance.fairness import (  # noqa: F401
    FLOODS,
    steps_until_a_quiet_tenant_is_answered,
    test_a_quiet_tenant_is_answered_within_five_steps_of_a_flood,
    test_a_quiet_tenants_stream_goes_on_while_another_sends_long_prompts,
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
def busy(core):
    return as_busy(core)


@pytest.mark.parametrize("flood", FLOODS)
def test_a_stock_scheduler_keeps_a_quiet_tenant_behind_a_flood(stock, flood):
    assert steps_until_a_quiet_tenant_is_answered(as_busy(stock), flood) > 30


def test_all_that_waits_is_still_counted_for_an_autoscaler(busy):
    for number in range(20):
        busy.add(str(number), busy.prompt(2), "ab"[number % 2], 20)
    busy.step(6)
    assert (len(busy.scheduler.running_batch.reqs), len(busy.scheduler.waiting_queue)) == (8, 12)
