"""What steps cost with vLLM's real scheduler, as counts."""

from unittest import mock

import pytest

from kvseal.engines.contract import FairShare
from tests.gpu.simulated import SimulatedGpu
from tests.vllm.inside import core as rig
from tests.vllm.inside.core import BLOCK, RIGHT
from tests.vllm.inside.kinds import KINDS
from tests.vllm.inside.planned import Core


@pytest.mark.parametrize("kind", ["recurrent with a draft", "indexer with a draft"])
def test_a_step_that_speculates_makes_the_host_wait_for_nothing(kind):
    with (gpu := SimulatedGpu()).installed():
        core, spent = Core(KINDS[kind], store=True), []
    core.add("a", core.prompt(1000, 2, BLOCK - 20), max_tokens=22)
    while len(core.tokens["a"]) < 2:
        core.step()
    for one in core.workers:
        one._kvseal.guard._clock = mock.Mock(return_value=0)  # so no audit is due
    for _ in range(16):
        with gpu.watched() as counts:
            core.step()
        spent.append(dict(counts))
    steps, ranks = core.steps[-16:], len(core.workers)
    assert all(step.scheduled_spec_decode_tokens for step in steps)
    assert any(step.kvseal_plan.changes["kv"].grants for step in steps)
    assert [step.get("waits") for step in spent] == [None] * 16
    # One to check, and one more if there is anything to zero. In Triton, the check is two.
    assert {step["launches"] for step in spent} <= {ranks, 2 * ranks}
    core.drain()
    assert core.tokens["a"] == [RIGHT] * 22


@pytest.mark.parametrize(
    ("newcomers", "tokens", "blocks", "compete"),
    [(2, 5, 17, False), (8, 5, 65, True), (2, 3 * BLOCK, 6, True), (2, 100, 65, True)],
    ids=["all fit", "too few seats", "too few blocks", "too few tokens"],
)
def test_fair_shares_cost_nothing_while_all_who_come_can_start(newcomers, tokens, blocks, compete):
    core = rig.Core(False, blocks=blocks, scheduler_config__max_num_scheduled_tokens=200)
    core.add("running", range(10, 15), max_tokens=9)
    core.step(2)
    for number in range(newcomers):
        core.add(str(number), [20 + number] * tokens, str(number))
    with mock.patch.object(FairShare, "begin", autospec=True, side_effect=FairShare.begin) as begin:
        core.step()
    assert begin.called == compete


def test_a_step_like_the_last_is_charged_without_a_look_at_its_requests():
    core = rig.Core(False, blocks=65)
    for number in range(10):
        core.add(str(number), [20 + number] * 5, str(number % 2), max_tokens=9)
    core.step(3)
    fair = core.scheduler._batching._fair
    before = sum(fair._served.values())
    with mock.patch.object(fair, "tokens_by_tenant", side_effect=AssertionError):
        core.step()
    assert sum(fair._served.values()) == before + 8
