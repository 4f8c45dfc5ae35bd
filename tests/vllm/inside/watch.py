"""The self-test and the watch, round vLLM's real scheduler."""

import asyncio
import itertools
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from kvseal import Keyring
from kvseal.core.pod import Pod
from kvseal.engines.api.watch import Watch
from kvseal.engines.launch import fatal
from kvseal.engines.vllm import admission
from kvseal.engines.vllm.control import Control
from kvseal.state import metrics
from kvseal.state.table_guard import TableGuard
from tests.vllm import mounts
from tests.vllm.inside.core import BLOCK, ENV, RIGHT, Core
from tests.vllm.inside.isolation import OTHER, SECRET, plant_once

RESULTS = ("passed", "failed", "inconclusive")


class Engine:
    """What the API process has of vLLM, in front of a `Core`."""

    errored = False

    def __init__(self, core):
        self.core, self.scheduler, self.engine_core = core, core.scheduler, self
        self.vllm_config = core.scheduler.vllm_config
        self.model_config = self.vllm_config.model_config
        self.input_processor = mock.Mock()
        self.before_step = self.before_request = lambda *_: None

    def step(self):
        self.before_step()
        self.core.step()

    async def call_utility_all_async(self, _, call):
        self.step()
        return [self.scheduler.answer(call)]

    async def add_request(self, name, prompt, params, data_parallel_rank):
        tokens, salt = prompt["prompt_token_ids"], prompt["cache_salt"]
        made = self.core.request(name, tokens, salt=salt, max_tokens=params.max_tokens)
        self.before_request(made)
        self.core.submit(made)
        while name not in self.core.endings:
            self.step()
        answer = SimpleNamespace(
            finished=True,
            outputs=[SimpleNamespace(finish_reason=self.core.endings[name])],
            num_cached_tokens=self.core.hit(name),
        )
        return mock.Mock(get=mock.AsyncMock(return_value=answer))


async def get(engine, path="/health"):
    sent = []

    async def app(scope, receive, send):
        sent.append({"status": 200})

    state = SimpleNamespace(state=SimpleNamespace(engine_client=engine))
    scope = {"type": "http", "method": "GET", "path": path, "app": state}
    await admission.Admission(app)(scope, None, mock.AsyncMock(side_effect=sent.append))
    return sent[0]["status"]


def watched(engine, *changes):
    """Runs the self-test once, and once more after each change.

    For each run: its result, the answer to /health after it, and the fault in the status.
    """

    def counts():
        return [metrics.SELF_TESTS.labels(result)._value.get() for result in RESULTS]

    async def watch_runs():
        watch = Watch(Control(engine), Pod.from_env(), mock.Mock(changed_files=list))
        watch._interval = 0.05
        admission.guard(engine, watch)
        watch.start()
        assert await get(engine) == 503
        runs, deadline = [], time.monotonic() + 60
        for change in (lambda: None, *changes):
            change()
            before = counts()
            while (after := counts()) == before:
                assert time.monotonic() < deadline, interrupt.call_args
                await asyncio.sleep(0.001)
            assert [await get(engine, path) for path in ("/metrics", "/kvseal/status")] == [200] * 2
            result = next(r for r, a, b in zip(RESULTS, after, before, strict=True) if a > b)
            runs.append((result, await get(engine), watch.status()["fault"]))
        return runs

    with mock.patch.object(fatal, "interrupt") as interrupt:
        return asyncio.run(watch_runs())


PASSED = ("passed", 200, None)


def failed(cause):
    return "failed", 503, f"self-test: {cause}"


def test_health_is_503_until_the_self_test_has_passed_under_any_policy(asynchronous):
    for policy in [{}, {"enabled": False, "generation": 3, "scrub": "Immediate", "ttl": 1}]:
        mounts.set_policy(ENV, **policy)
        core = Core(asynchronous, parallel_config__world_size=2)
        assert watched(Engine(core)) == [PASSED]
        assert not core.kv.any()


def test_it_passes_again_and_again_amid_tenants_who_take_its_blocks_at_once(asynchronous):
    for batching, windows in [("Shared", (0,)), ("PerBoundary", (0,)), ("Shared", (0, BLOCK))]:
        mounts.set_policy(ENV, batching=batching)
        core, names = Core(asynchronous, windows=windows, blocks=30), map(str, itertools.count())

        def keep_busy(core=core, names=names):
            if len(core.scheduler.requests) < 3:
                core.add(name := next(names), SECRET, str(int(name) % 2), max_tokens=3)

        engine = Engine(core)
        engine.before_step = keep_busy
        assert watched(engine, *[lambda: None] * 4) == [PASSED] * 5
        assert {token for tokens in core.tokens.values() for token in tokens} == {RIGHT}


def test_a_run_whose_blocks_were_evicted_is_inconclusive_and_leaves_the_engine_in_service():
    engine, names = Engine(core := Core(False, blocks=4)), map(str, itertools.count())

    def crowd():
        engine.before_request = lambda _: core.run(name := next(names), OTHER, name)

    assert watched(engine, crowd) == [PASSED, ("inconclusive", 200, None)]


def test_a_run_across_a_new_identity_key_or_a_full_queue_is_inconclusive():
    engine = Engine(Core(False))

    def before_request(effect):
        return lambda: setattr(engine, "before_request", mock.Mock(side_effect=effect))

    rotate = before_request(lambda _: Keyring.generate().save(ENV["KVSEAL_KEYRING"]))
    runs = watched(engine, rotate, before_request(RuntimeError("full")), before_request(None))
    assert runs == [PASSED, *[("inconclusive", 200, None)] * 2, PASSED]


def test_a_new_identity_key_between_two_of_its_requests_is_no_fault():
    engine = Engine(core := Core(False))

    def rotate_once_the_second_has_ended():
        if len(core.endings) == 5:
            Keyring.generate().save(ENV["KVSEAL_KEYRING"])

    step = core.step
    core.step = lambda: (step(), rotate_once_the_second_has_ended())
    assert watched(engine, lambda: None) == [PASSED, ("inconclusive", 200, None)]


def test_a_run_while_the_policy_is_damaged_is_no_fault():
    def damage():
        Path(ENV["KVSEAL_POLICY"]).write_text("{")

    runs = watched(Engine(Core(False)), damage, lambda: mounts.set_policy(ENV))
    assert runs == [PASSED, ("inconclusive", 503, None), PASSED]


def test_an_engine_that_ignores_the_salt_fails_the_self_test():
    engine, hashes = Engine(Core(False)), []

    def unsalt(made):
        hashes.append(made.block_hashes)
        made.block_hashes = hashes[0]

    engine.before_request = unsalt
    assert watched(engine) == [failed("its own request ended in an error")]

    engine = Engine(Core(False))
    engine.core.hit = lambda name: 1
    assert watched(engine) == [failed("a prompt got a hit in another boundary")]


def test_an_engine_that_never_hits_fails_the_self_test():
    engine = Engine(core := Core(False))
    core.scheduler.kv_cache_manager.enable_caching = False
    assert watched(engine) == [failed("a repeated prompt got no hit in its own boundary")]


def test_a_scrubber_that_stops_working_on_one_rank_fails_the_next_run():
    core = Core(False, parallel_config__world_size=2)

    def disable():
        core.workers[1]._kvseal.guard.scrubbers["kv"]._zero = mock.Mock()

    assert watched(Engine(core), disable) == [PASSED, failed("a purged block was not zeroed")]


def test_a_scrubber_that_zeroes_the_wrong_memory_fails_the_self_test():
    core = Core(False)
    core.worker.model_runner.kv = core.kv.clone()
    blind = "the scrubber does not see the KV pool, or a part of it"
    assert watched(Engine(core)) == [failed(blind)]


def test_a_worker_that_checks_no_table_fails_the_self_test():
    with mock.patch.object(
        TableGuard, "check", autospec=True, side_effect=lambda own, *_: own.skip()
    ):
        assert watched(Engine(Core(False))) == [failed("a worker's block table was not checked")]


def test_a_violation_puts_the_engine_out_of_service_though_the_self_test_would_pass():
    engine = Engine(core := Core(False))

    async def violate():
        watch = Watch(Control(engine), Pod.from_env(), mock.Mock(changed_files=list))
        admission.guard(engine, watch)
        watch.start()
        async with asyncio.timeout(60):
            for status in (200, 503):
                while await get(engine) != status:
                    await asyncio.sleep(0.01)
                plant_once(core.worker, name := str(status), 16)
                core.run(name, OTHER)
        return watch.status()["fault"]

    assert asyncio.run(violate()).startswith("violation: ")


def test_a_store_is_left_unused_if_vllm_turns_prefix_caching_off_as_the_model_loads():
    async def status(core):
        watch = Watch(Control(Engine(core)), Pod.from_env(), mock.Mock(changed_files=list))
        watch.start()
        async with asyncio.timeout(60):
            while watch.refusal():
                await asyncio.sleep(0.001)
        return watch.status()

    Core(False, store=True).run("saved", SECRET)
    core = Core(False, store=True, cache_config__enable_prefix_caching=False)
    assert [core.run("a", SECRET), core.run("b", OTHER)] == [len(SECRET), len(OTHER)]
    assert "prefix caching off" in asyncio.run(status(core))["store"]["unused"]
    core = Core(False, store=True)
    assert [core.run("a", SECRET), core.run("b", OTHER)] == [5, len(OTHER)]


def test_a_server_whose_hooks_did_not_run_answers_503():
    assert asyncio.run(get(mock.Mock())) == 503
