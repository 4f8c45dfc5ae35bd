"""Violations: each fault is planted in vLLM's own bookkeeping, with and without kvseal."""

import contextlib
import inspect
import itertools
import json
import logging
import random
from unittest import mock

from vllm import PoolingParams
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import Request, RequestStatus

from kvseal.state import metrics
from kvseal.state.snapshot import Cause
from tests.vllm import mounts
from tests.vllm.inside.core import BLOCK, ENV, RIGHT, Core, refusal, request

SECRET = range(1000, 1000 + 2 * BLOCK + 5)
OTHER = range(5000, 5000 + 2 * BLOCK + 5)


@contextlib.contextmanager
def logged(name, level=logging.ERROR):
    lines, log = [], logging.getLogger(name)
    handler = mock.Mock(level=level, handle=lambda record: lines.append(record.getMessage()))
    log.addHandler(handler)
    log.setLevel(level)
    try:
        yield lines
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


def digest(tenant):
    return mounts.salt_of(ENV, tenant).boundary_digest


def plant_once(worker, name, block, column=0, table=0):
    def meddle(runner):
        if name in runner.rows:
            runner.tables[table, runner.rows[name], column], worker.meddle = block, None

    worker.meddle = meddle


def test_the_scheduler_is_asynchronous_when_vllm_says_so(asynchronous):
    assert isinstance(Core(asynchronous).scheduler, AsyncScheduler) == asynchronous


def test_a_request_with_no_valid_salt_ends_in_an_error_and_computes_nothing(asynchronous):
    core = Core(asynchronous)
    for name, salt in {"none": None, "forged": mounts.signed(ENV, "acme")[:-8] + "0" * 8}.items():
        assert core.run(name, SECRET, salt=salt) == 0
        assert core.endings[name] == "error"
    assert core.run("good", SECRET, extra_args={"kv_transfer_params": "text"}) == len(SECRET)


def test_a_stale_id_in_a_workers_table_stops_that_request_alone(asynchronous):
    for sealed in (False, True):
        core = Core(asynchronous, sealed=sealed)
        core.run("victim", SECRET, "acme")
        core.run("warm", OTHER, "zephyr")
        plant_once(core.worker, "reader", block := core.holding(SECRET)[0])
        before = metrics.VIOLATIONS.labels("worker")._value.get()
        with logged("kvseal.state.report") as incidents:
            core.add("bystander", range(100, 140), "third", max_tokens=3)
            core.run("reader", OTHER, "zephyr", max_tokens=3)
        assert bool(core.worker.read["reader"] & set(SECRET)) == (not sealed)
    assert (core.tokens["reader"], core.endings["reader"]) == ([], "error")
    assert core.tokens["bystander"] == [RIGHT] * 3
    assert metrics.VIOLATIONS.labels("worker")._value.get() == before + 1
    step = next(step for step in core.steps if "reader" in step.num_scheduled_tokens)
    assert list(map(json.loads, incidents)) == [
        {
            "incident": "violation",
            "check": "worker",
            "batch": step.kvseal_plan.step,
            "request": "reader",
            "boundary": digest("zephyr"),
            "block": block,
            "blockBoundary": digest("acme"),
        }
    ]
    assert core.settle()["fault"].startswith("violation: the worker's check stopped a request")
    assert core.run("again", SECRET, "acme") == 5
    assert core.tokens["again"] == [RIGHT]


def test_a_stale_id_cannot_write_to_anothers_block_or_leave_its_kv_behind(asynchronous):
    for sealed in (False, True):
        core = Core(asynchronous, sealed=sealed)
        core.run("victim", SECRET, "acme")
        plant_once(core.worker, "writer", core.holding(SECRET)[0])
        core.run("writer", OTHER, "zephyr")
        core.run("again", SECRET, "acme")
        assert (core.tokens["again"] == [RIGHT]) == sealed
    assert core.holding(OTHER) == []


def test_a_violation_on_a_rank_whose_output_vllm_drops_is_still_heard(asynchronous):
    core = Core(asynchronous, parallel_config__world_size=2)
    core.run("victim", SECRET, "acme")
    plant_once(core.workers[1], "reader", core.holding(SECRET)[0])
    core.run("reader", OTHER, "zephyr")
    assert (core.tokens["reader"], core.endings["reader"]) == ([], "error")


def test_an_id_that_is_no_block_at_all_is_a_violation_too():
    core = Core(False)
    for block in (-3, 0, 17, 2**31 - 1):
        plant_once(core.worker, str(block), block)
        core.run(str(block), OTHER)
        assert core.endings[str(block)] == "error"


def test_requests_whose_new_blocks_never_reach_the_table_do_not_meet_in_another(asynchronous):
    for sealed, lost in itertools.product((False, True), ("entry", "length")):
        core = Core(asynchronous, sealed=sealed)

        def lose(runner, lost=lost):
            if lost == "entry":
                runner.tables[:, :, 1:] = 0
            else:
                runner.lengths[:] = runner.lengths.clip(max=1)

        core.worker.meddle = lose
        core.add("a", SECRET[: BLOCK - 1], "acme", max_tokens=5)
        core.run("b", OTHER[: BLOCK - 1], "zephyr", max_tokens=5)
        assert set(core.endings.values()) == {"error" if sealed else "length"}
        assert core.kv[0].any() == (lost == "entry" and not sealed)


def test_a_violation_is_reported_even_if_its_request_has_gone_by_then():
    core = Core(True)
    core.run("victim", SECRET, "acme")
    plant_once(core.worker, "gone", core.holding(SECRET)[0])
    core.add("gone", OTHER, "zephyr")
    core.step()
    core.scheduler.finish_requests(["gone"], RequestStatus.FINISHED_ABORTED)
    core.drain()
    assert core.settle()["fault"].startswith("violation")
    assert core.holding(OTHER) == []


def test_an_index_that_ignores_the_salt_gives_an_error_and_not_a_hit(asynchronous):
    for sealed in (False, True):
        core = Core(asynchronous, sealed=sealed)
        victim = core.add("victim", SECRET, "acme")
        core.drain()
        confused = request("reader", OTHER, "zephyr")
        confused.block_hashes[:] = victim.block_hashes
        with logged("kvseal.state.report") as incidents:
            core.submit(confused)
            core.drain()
        assert bool(core.worker.read["reader"] & set(SECRET)) == (not sealed)
    assert (core.tokens["reader"], core.endings["reader"]) == ([], "error")
    assert [json.loads(line)["check"] for line in incidents] == ["scheduler"]


def test_a_block_that_is_handed_out_twice_is_zeroed_and_its_first_holder_stopped(asynchronous):
    for sealed in (False, True):
        core = Core(asynchronous, sealed=sealed)
        core.add("first", SECRET[:20], "acme", max_tokens=8)
        core.step(2)
        block = core.pool.blocks[core.blocks_of("first")[0]]
        block.ref_cnt = 0
        core.pool.free_block_queue.prepend_n([block])
        core.add("second", OTHER[:10], "zephyr", max_tokens=1)
        core.step(3)
        assert bool(core.worker.read["first"] & set(OTHER)) == (not sealed)
    assert (core.endings["first"], core.tokens["second"]) == ("error", [RIGHT])


def test_a_copy_from_anothers_block_is_not_made():
    core = Core(False)
    core.run("victim", SECRET, "acme")
    core.add("copier", OTHER, "zephyr")
    source = core.holding(SECRET)[0]

    def copies():
        return [KVCacheBlockCopy(source, core.blocks_of("copier")[0])], []

    with mock.patch.object(core.scheduler.kv_cache_manager, "take_kv_cache_block_copies", copies):
        core.step()
    assert core.steps[-1].kv_cache_block_copies is None
    assert core.endings["copier"] == "error"


def test_a_request_that_hit_blocks_which_a_violation_spoiled_is_stopped_too(asynchronous):
    core = Core(asynchronous)
    core.run("victim", SECRET, "acme")
    plant_once(core.worker, "first", core.holding(SECRET)[0])
    core.add("first", OTHER, "zephyr")
    core.run("twin", OTHER, "zephyr")
    assert (core.tokens["twin"], core.endings["twin"]) == ([], "error")
    assert core.run("retry", OTHER, "zephyr") == len(OTHER)
    assert core.tokens["retry"] == [RIGHT]


def test_ids_that_a_sliding_window_has_left_are_no_violation_but_those_in_it_are(asynchronous):
    core = Core(asynchronous, windows=(0, BLOCK), blocks=25)
    core.add("long", SECRET, "acme", max_tokens=4 * BLOCK)
    for index in range(8):
        core.add(f"short {index}", range(index * 100 + 10, index * 100 + 80), f"tenant {index}")
        core.step(12)
    assert "long" not in core.endings
    assert core.tokens["long"] == [RIGHT] * len(core.tokens["long"])
    runner = core.worker.model_runner
    assert runner.tables[1, runner.rows["long"], 0] == 0
    last = runner.lengths[1, runner.rows["long"]] - 1
    plant_once(core.worker, "long", core.holding(range(710, 740))[0], last, table=1)
    core.drain()
    assert core.endings["long"] == "error"


def test_what_a_window_had_left_is_no_violation_when_its_request_has_since_begun_again():
    """With three steps in flight, it can be pre-empted and resumed before the finding is read."""
    core = Core(True, windows=(BLOCK,), scheduler_config__max_num_batched_tokens=BLOCK)
    core.add("bystander", [1], "zephyr", max_tokens=BLOCK)
    scheduler, long = core.scheduler, core.add("long", range(1000, 1000 + 5 * BLOCK), max_tokens=9)
    core.step(7)
    long.next_decode_eligible_step = 99
    core.step(2)
    core.depth = 5
    plant_once(core.worker, "long", 16)
    core.step()
    assert scheduler.supervisor.acks.collect(core.steps[-1].kvseal_plan.step)
    scheduler._preempt_request(scheduler.running.pop(), 0.0)
    scheduler.supervisor.ledger.spaces["kv"].condemn(range(1, 17), Cause.EXPIRED)
    core.depth = 6
    core.step(2)
    assert (long.status, long.num_computed_tokens) == (RequestStatus.RUNNING, BLOCK - 1)
    core.depth = 1
    core.step(4)
    assert scheduler.answer("tick")["fault"] is None


def test_a_step_that_went_round_the_check_stops_the_engine():
    core = Core(False)
    core.worker.model_runner.prepare_attn = lambda: None
    assert "without the check" in refusal(core.run, "a", SECRET)


def test_a_scrub_that_does_not_work_is_a_fault_and_no_policy_is_confirmed_after_it():
    core = Core(False)
    with mock.patch.object(core.worker._kvseal.guard.scrubbers["kv"], "_zero"):
        core.run("a", SECRET)
    status = core.settle()
    assert status["fault"] == "audit: a zeroed block did not read back as zero"
    assert status["policy"] == ""


def test_a_pooling_request_that_is_stopped_gets_an_error_that_spares_the_api_process():
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.output_processor import OutputProcessor

    core, params = Core(False), PoolingParams(task="embed")
    core.submit(Request("a", [1, 2], None, params, cache_salt="forged"))
    core.drain()
    fields = dict.fromkeys(EngineCoreRequest.__struct_fields__[:9]) | {"arrival_time": 0.0}
    fields |= {"request_id": "a", "prompt_token_ids": [1, 2], "pooling_params": params}
    stats = {"log_stats", "collect_stats"} & inspect.signature(OutputProcessor).parameters.keys()
    processor, queue = OutputProcessor(None, **dict.fromkeys(stats, False)), mock.Mock()
    processor.add_request(EngineCoreRequest(**fields, external_req_id="a"), None, queue=queue)
    processor.process_outputs([core.last_ending])
    (answer,) = queue.put.call_args.args
    assert isinstance(answer, Exception) or answer.error


def test_batches_are_logged_by_id_and_digest_at_debug_level():
    core = Core(False)
    core.add("a", SECRET, "acme")
    with logged("kvseal.state.supervisor", logging.DEBUG) as lines:
        core.run("b", OTHER, "zephyr")
    assert lines == [f"batch 1: {' '.join(sorted([digest('acme'), digest('zephyr')]))}"]


def test_a_crowded_engine_gives_right_answers_and_no_block_ever_has_two_tenants(asynchronous):
    chunked = {"scheduler_config__max_num_batched_tokens": BLOCK + 9}
    by_priority = {"scheduler_config__policy": "priority"}
    kinds = [((0,), {}), ((0, BLOCK), chunked), ((0,), chunked | by_priority), ((2 * BLOCK,), {})]
    for seed, (windows, more) in enumerate(kinds):
        chance, core = random.Random(seed), Core(asynchronous, windows=windows, blocks=14, **more)
        ranges = {tenant: range(1000 * tenant, 1000 * tenant + 900) for tenant in (1, 2, 3)}
        aborted = set()
        for turn in range(150):
            if chance.random() < 0.3:
                tenant = chance.choice(list(ranges))
                prompt = ranges[tenant][: chance.randint(1, 3 * BLOCK)]
                made = request(str(turn), prompt, str(tenant), chance.randint(1, 2 * BLOCK))
                made.priority = chance.randrange(3)
                core.submit(made)
            if chance.random() < 0.1 and core.scheduler.running:
                aborted.add(name := chance.choice(core.scheduler.running).request_id)
                core.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
            if chance.random() < 0.05:
                scrub, batching = (
                    chance.choice(["Deferred", "Immediate"]),
                    chance.choice(["Shared", "PerBoundary"]),
                )
                mounts.set_policy(
                    ENV, scrub=scrub, batching=batching, enabled=chance.random() < 0.8
                )
                core.scheduler.answer("tick")
            core.step()
            blocks = [block for tokens in ranges.values() for block in core.holding(tokens)]
            assert len(blocks) == len(set(blocks))
        core.drain()
        assert any(step.preempted_req_ids for step in core.steps)
        assert {token for tokens in core.tokens.values() for token in tokens} == {RIGHT}
        assert set(core.endings.values()) == {"length"}
        assert core.endings.keys() == core._prompts.keys() - aborted
        mounts.set_policy(ENV, generation=1)
        core.settle()
        assert (core.kv.any(), core.settle()["fault"]) == (False, None)
        assert (
            core.scheduler.supervisor.ledger.states()["clean"]
            == core.pool.get_num_free_blocks()
            == 13
        )
        mounts.set_policy(ENV)
