"""SGLang's scheduler, with the supervisor round each step.

Nothing that a request does may raise here, because that would stop the engine for every tenant.
"""

import itertools
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReqOutput
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.scheduler import NextBatchPlan, PrefillDelayerSinglePassExecutor, Scheduler
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome

from kvseal.core.errors import KvsealError
from kvseal.core.pod import Pod
from kvseal.engines.api.admission import BAD_SALT
from kvseal.engines.contract import PolicySnapshot, SlotGuard
from kvseal.engines.grammars.pace import TOO_SLOW
from kvseal.engines.launch import fatal, nodes
from kvseal.engines.launch.keyrings import NamedSnapshot, RankKeyrings
from kvseal.engines.launch.last_scrub import LastScrub
from kvseal.engines.sglang import data_parallel, grammars, pool, redaction, requests, resolved
from kvseal.engines.sglang.batching import Batching
from kvseal.engines.sglang.control import TimedCall
from kvseal.engines.sglang.media import Embeddings
from kvseal.engines.sglang.patches import SCHEDULER, STORE
from kvseal.engines.sglang.ranks import Ranks
from kvseal.engines.sglang.relay import Relay
from kvseal.engines.sglang.settings import SGLANG
from kvseal.engines.sglang.steps import Steps
from kvseal.engines.sglang.tracker import PoolTracker

log = logging.getLogger(__name__)

BEAMS = "beam search is refused: a beam has rows that belong to no request"


class SealedScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with fatal.recording(), SGLANG.hooking("scheduler"):
            super().__init__(*args, **kwargs)
            self._attach()
        # Not before, or it would hide why a start failed.
        redaction.install()

    def init_model_config(self) -> None:
        super().init_model_config()
        resolved.check_model(self.model_config)

    def _attach(self) -> None:
        self._now, self._iteration, self._arrivals = 0.0, 0, itertools.count()
        self._ranks, pod, several = Ranks(self), Pod.from_env(), nodes.from_env()
        self._keyrings = RankKeyrings(several, pod) if several else None
        self._last_scrub, revision = LastScrub(self._ranks.group), pod.provenance.revision
        pools = pool.find(self.tp_worker.model_runner, self.draft_worker)
        # In each pool, a request has one finding for what it reads and one for what it writes.
        acks = self._ranks.acks(findings=2 * len(pools) * self.req_to_token_pool.size)
        specs, rank = [one.spec for one in pools], self._ranks.number
        self._tracker = PoolTracker(
            self, specs, acks, revision=revision, reports=not rank, clock=lambda: self._now
        )
        self.supervisor = supervisor = self._tracker.supervisor
        self._steps = Steps(self, self._tracker, SlotGuard(acks.sender(rank), pools))
        self._embeddings = Embeddings(self)
        self._relay = Relay(self) if self.draft_worker else None
        self._batching = Batching(self, supervisor, super().get_prefill_adder_class())
        self.grammars = grammars.Grammars(self.grammar_manager, lambda: self._now)
        supervisor.followers.append(self.grammars.cache.follow)
        SCHEDULER.wrap(type(self.invariant_checker), "run", self._check_unless_violated)
        data_parallel.install_in_scheduler(type(self.request_receiver))
        self._storage = None
        if controller := self.tree_cache.cache_controller:
            self._storage = controller.storage_backend
            self._storage.bind(supervisor, self.tree_cache)
            STORE.wrap(controller, "start_loading", self._scrub_and_load)

    def run_event_loop(self) -> None:
        try:
            super().run_event_loop()
        except Exception as error:
            # As a pod's first process, SGLang would end with status 0. The words may hold a prompt.
            fatal.record(KvsealError(f"{nodes.RAISED} {type(error).__name__}; see above"))
            raise
        finally:
            # The pool first, in case a later part fails.
            for part in (self._steps.guard, self._storage, self._embeddings, self._relay):
                if part is not None:
                    part.zero_all()
            self._last_scrub.done(self._steps.guard.owned_blocks)
            log.info("zeroed the KV pool")

    def set_internal_state(self, message: Any) -> Any:
        """Take the policy, or answer a call. `control` has the other end."""
        self._tracker.settle()
        reply = None
        match message.server_args:
            case PolicySnapshot() as snapshot:
                self._follow(snapshot)
            case NamedSnapshot() as named if self._keyrings:
                self._follow(self._keyrings.take(named))
            case TimedCall(call, now, slow):
                self._now = now
                answer = self._tick(slow) if call == "tick" else self.supervisor.answer(call)
                reply = SetInternalStateReqOutput(updated=(self._ranks.group, answer))
        self._tracker.settle()
        return reply

    def _tick(self, slow: list[str]) -> Any:
        """The status, on the rank that reports. Each rank has staging of its own to wait for."""
        self._end_slow_grammars(slow)
        if self._keyrings:
            self._keyrings.look()
        status = self.supervisor.answer("tick")
        # A pipeline uses no store, so one stage has all the ranks.
        if self._storage:
            own = self.supervisor.staged()
            elsewhere = self._ranks.total(own) - own
            if status:
                status["staleHeld"] += elsewhere
        return status

    def _follow(self, snapshot: PolicySnapshot) -> None:
        self.supervisor.follow(snapshot)
        for request in requests.live(self):
            self._set_apart_if_barred(request)

    def flush_cache(self, *args: Any, **kwargs: Any) -> bool:
        return False

    # Requests

    def _create_generation_req(self, *args: Any, **kwargs: Any) -> Any:
        request = super()._create_generation_req(*args, **kwargs)
        holder = self.supervisor.verify(request.cache_salt)
        if not holder and self._keyrings:
            holder = self._keyrings.while_awaited(request.cache_salt)
        if holder:
            request.kvseal = requests.Admitted(holder, holder.tenant, next(self._arrivals))
            self._set_apart_if_barred(request)
            if self._storage:
                self._storage.returning.note(request)
        return request

    def _add_request_to_queue(self, request: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(request, "kvseal"):
            self._reject_bad_request(request, BAD_SALT)
        elif request.sampling_params.beam_width:
            self._reject_bad_request(request, BEAMS)
        else:
            self._embeddings.set_apart(request)
            super()._add_request_to_queue(request, *args, **kwargs)

    def _set_apart_if_barred(self, request: Any) -> None:
        if self.supervisor.ledger.snapshot.bar(request.kvseal.holder):
            requests.set_apart(request)
            if self._storage and not request.kv.holds_kv:
                # What was fetched for it goes too.
                self.tree_cache.finish(request.cache_request_handle, CacheRequestOutcome.ABORT)

    def _end_slow_grammars(self, carried: list[str]) -> None:
        running = (one for one in requests.live(self) if not (one.finished() or one.to_finish))
        if not (constrained := {one.rid: one for one in running if one.grammar is not None}):
            return
        # One rank's clock decides, or the ranks would end different requests.
        slow = self._ranks.agree(lambda: grammars.too_slow(constrained.values()), carried)
        for request in filter(None, map(constrained.get, slow)):
            request.to_finish = FINISH_ABORT(TOO_SLOW, HTTPStatus.BAD_REQUEST)

    # Batches

    def increment_scheduler_iterations(self) -> None:
        self._iteration += 1
        super().increment_scheduler_iterations()

    def get_next_batch_to_run(self, running_batch: Any, last_batch: Any) -> Any:
        # Beside another group's prompt, a step of decoding passes for one of reading. A turn's part
        # of such a step is back in the running batch already.
        was_decoding = last_batch and last_batch.decoding_reqs is last_batch.reqs
        is_back = was_decoding and last_batch is not running_batch
        return super().get_next_batch_to_run(running_batch, None if is_back else last_batch)

    def get_new_batch_prefill(self, running: Any) -> Any:
        if self.waiting_queue and self.supervisor.ledger.snapshot.policy.scrub == "Immediate":
            self._tracker.settle()  # or a node whose count has just reached zero could be hit
        self._planned = False
        planned = None if self._sits_out else self._batching.prefill(running, self._plan_prefill)
        if self.prefill_delayer and not self._planned:  # the other groups wait to hear from this
            delay = PrefillDelayerSinglePassExecutor(self.prefill_delayer, token_usage=0.0)
            delay.finalize(actual_prefill_bs=0)
        return planned or NextBatchPlan(batch_to_run=None, running_batch=running)

    def _plan_prefill(self, running: Any) -> Any:
        self._planned = True
        return super().get_new_batch_prefill(running)

    def get_prefill_adder_class(self) -> Any:
        in_turn = self.supervisor.per_boundary
        return self._batching.adder if in_turn else super().get_prefill_adder_class()

    def update_running_batch(self, running: Any) -> Any:
        if not self.supervisor.per_boundary:
            return super().update_running_batch(running)
        return (
            None if self._sits_out else self._batching.decode(running, super().update_running_batch)
        )

    @property
    def _sits_out(self) -> bool:
        """Under `PerBoundary`, groups that would share a step take turns."""
        return self.supervisor.per_boundary and not self._ranks.has_turn(self._iteration)

    def maybe_sleep_on_idle(self) -> None:
        # Another group may be waiting for its turn.
        if not (self.supervisor.per_boundary and self._ranks.shares_steps):
            super().maybe_sleep_on_idle()

    # Steps

    def run_batch(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._steps.check(batch)
        if self._relay:
            self._relay.note(batch)
        result = super().run_batch(batch, *args, **kwargs)
        running = self.running_batch
        self._batching.launched(batch)
        if self.pp_group.world_size > 1:  # each micro-batch has a running batch of its own
            batches = self.running_mbs
            batches[:] = [self.running_batch if one is running else one for one in batches]
        return result

    def process_batch_result(self, batch: Any, result: Any) -> None:
        self._steps.confirm()
        super().process_batch_result(batch, result)

    def on_idle(self) -> None:
        self._steps.on_idle()
        super().on_idle()

    def _scrub_and_load(self, load: Callable[[], Any]) -> Any:
        """Zero a load's pages in a step of their own, since it begins before its batch does."""
        if loads := self.tree_cache.cache_controller.load_queue:
            self._tracker.note_loads(loads)
            self._steps.scrub()
        return load()

    def _check_unless_violated(self, check: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if self.supervisor.violated else check(*args, **kwargs)
