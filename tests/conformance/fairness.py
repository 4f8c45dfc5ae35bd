"""Fair shares in an engine's real scheduler, counted in steps. Each `inside` folder runs these.

They take `busy`: a core of 8 seats and 256 tokens or more that reads 32 tokens a step, with `add`,
`step`, `drain`, `endings`, `prompt(length)`, `answers` by name, `policy(**changes)`,
and whether it `reads_one_prompt` at a time. `add_adapted` adds a request for its tenant's own
adapter, in an engine that has a slot for one.
"""

import itertools
import os
from collections import Counter

import pytest

from kvseal.core.policy import TenantPolicy
from tests.vllm.mounts import signed

RIGHT = 7
# Each is a number of requests, the length of their prompts, and that of their answers.
FLOODS = {"seats": (20, 2, 24), "memory": (12, 50, 24), "prompts": (6, 200, 1)}


def steps_until_a_quiet_tenant_is_answered(core, flood):
    count, prompt, answer = FLOODS[flood]
    for number in range(count):
        core.add(f"flood {number}", core.prompt(prompt), "flood", answer)
    core.step(1 if flood == "prompts" else 14)
    core.add("quiet", core.prompt(20), "quiet", 4)
    steps = next(n for n in itertools.count() if core.answers["quiet"] or core.step())
    core.drain()
    wanted = {f"flood {number}": [RIGHT] * answer for number in range(count)}
    assert core.answers == wanted | {"quiet": [RIGHT] * 4}
    return steps


@pytest.mark.parametrize("batching", ["Shared", "PerBoundary"])
@pytest.mark.parametrize("flood", FLOODS)
def test_a_quiet_tenant_is_answered_within_five_steps_of_a_flood(busy, flood, batching):
    busy.policy(batching=batching)
    most = 5
    if batching == "PerBoundary":
        # Every other step is the flood's, and SGLang finishes the prompt that it has begun.
        most = 2 * 7 + 2 if flood == "prompts" and busy.reads_one_prompt else 6
    steps = steps_until_a_quiet_tenant_is_answered(busy, flood)
    assert steps <= most, steps


def tokens_served(core, salts, steps=100):
    """Each tenant keeps 12 requests open, and takes its salts in turn."""
    numbers, opened = itertools.count(), {tenant: [] for tenant in salts}
    for _ in range(steps):
        for tenant, names in opened.items():
            names[:] = [name for name in names if name not in core.endings]
            while len(names) < 12:
                names.append(f"{tenant} {(number := next(numbers))}")
                salt = salts[tenant][number % len(salts[tenant])]
                core.add(names[-1], core.prompt(3), tenant, 8 + number % 9, salt=salt)
        core.step()
    served = Counter()
    for name, tokens in core.answers.items():
        served[name.split()[0]] += len(tokens)
    core.drain()
    return served


@pytest.mark.parametrize(
    ("batching", "steps"),
    # Turns are even, so the lighter tenant gets some hundred tokens ahead before its seats pay.
    [("Shared", 400), pytest.param("PerBoundary", 8000, marks=pytest.mark.wide)],
)
def test_two_floods_are_served_by_their_weights(busy, batching, steps):
    busy.policy(batching=batching, tenants={"a": TenantPolicy(weight=3)})
    served = tokens_served(busy, {tenant: [signed(os.environ, tenant)] for tenant in "ab"}, steps)
    assert served["a"] / served["b"] == pytest.approx(3, rel=0.1), served


@pytest.mark.parametrize("batching", ["Shared", "PerBoundary"])
def test_a_tenant_gains_nothing_by_splitting_into_sessions(busy, batching):
    busy.policy(batching=batching)
    sessions = [signed(os.environ, "a", session=str(number)) for number in range(5)]
    served = tokens_served(busy, {"a": sessions, "b": [signed(os.environ, "b")]})
    assert served["a"] < 1.1 * served["b"], served


def test_a_quiet_tenants_stream_goes_on_while_another_sends_long_prompts(busy):
    busy.add("quiet", busy.prompt(3), "quiet", 10)
    for number in range(6):
        busy.add(f"flood {number}", busy.prompt(200), "flood", 1)
    busy.step(24)
    assert "quiet" in busy.endings
    busy.drain()


def test_a_request_too_big_to_fit_keeps_no_quiet_tenant_waiting(busy):
    for number in range(4):
        busy.add(f"flood {number}", busy.prompt(40), "flood", 23)
    busy.step(8)
    busy.add("big", busy.prompt(200), "big", 1)
    busy.step(3)
    busy.add("quiet", busy.prompt(3), "quiet", 1)
    busy.step(5)
    assert [*busy.endings] == ["quiet"]
    busy.drain()
    assert busy.answers["big"] == [RIGHT]


def test_a_flood_cannot_keep_an_adapters_slot_from_another_tenant(busy):
    for number in range(40):
        busy.add_adapted(f"flood {number}", "flood", 5 + number % 7)
    busy.step(3)
    busy.add_adapted("quiet", "quiet", 1)
    busy.drain()
    assert len(busy.endings) == 41
    assert [*busy.endings].index("quiet") <= 10
