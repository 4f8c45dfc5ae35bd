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
from sglang.srt.managers.scheduler import NextBatchPlan, Scheduler
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome
from sglang.srt.runtime_context import get_parallel

from kvseal.core.pod import Pod
from kvseal.engines.api.admission import BAD_SALT
from kvseal.engines.contract import PolicySnapshot, SlotGuard
from kvseal.engines.grammars.pace import TOO_SLOW
from kvseal.engines.launch import fatal
from kvseal.engines.sglang import grammars, pool, redaction, requests, resolved
from kvseal.engines.sglang.batching import Batching
from kvseal.engines.sglang.control import TimedCall
from kvseal.engines.sglang.patches import SCHEDULER, STORE
from kvseal.engines.sglang.settings import SGLANG
from kvseal.engines.sglang.steps import Steps, shared_acks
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
        self._now, self._arrivals, rank = 0.0, itertools.count(), self.tp_group.rank_in_group
        kv = pool.find(self.tp_worker.model_runner)
        acks = shared_acks(self.tp_group, self.req_to_token_pool.size)
        revision = Pod.from_env().provenance.revision
        self._tracker = PoolTracker(
            self, kv.spec, acks, revision=revision, reports=not rank, clock=lambda: self._now
        )
        self.supervisor = supervisor = self._tracker.supervisor
        self._steps = Steps(self, self._tracker, SlotGuard(acks.sender(rank), [kv]))
        self._batching = Batching(self, supervisor, super().get_prefill_adder_class())
        self.grammars = grammars.Grammars(self.grammar_manager, lambda: self._now)
        supervisor.followers.append(self.grammars.cache.follow)
        SCHEDULER.wrap(type(self.invariant_checker), "run", self._check_unless_violated)
        self._storage = None
        if controller := self.tree_cache.cache_controller:
            self._storage = controller.storage_backend
            self._storage.bind(supervisor, self.tree_cache)
            STORE.wrap(controller, "start_loading", self._scrub_and_load)

    def run_event_loop(self) -> None:
        try:
            super().run_event_loop()
        finally:
            self._steps.guard.zero_all()
            if self._storage:
                self._storage.host.zero_all()
            log.info("zeroed the KV pool")

    def set_internal_state(self, message: Any) -> Any:
        """Take the policy, or answer a call. `control` has the other end."""
        self._tracker.settle()
        reply = None
        match message.server_args:
            case PolicySnapshot() as snapshot:
                self.supervisor.follow(snapshot)
                for request in requests.live(self):
                    self._set_apart_if_barred(request)
            case TimedCall(call, now):
                self._now = now
                if call == "tick":
                    self._end_slow_grammars()
                answer = get_parallel().dp_rank or 0, self.supervisor.answer(call)
                reply = SetInternalStateReqOutput(updated=answer)
        self._tracker.settle()
        return reply

    def flush_cache(self, *args: Any, **kwargs: Any) -> bool:
        return False

    # Requests

    def _create_generation_req(self, *args: Any, **kwargs: Any) -> Any:
        request = super()._create_generation_req(*args, **kwargs)
        if holder := self.supervisor.verify(request.cache_salt):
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
            super()._add_request_to_queue(request, *args, **kwargs)

    def _set_apart_if_barred(self, request: Any) -> None:
        if self.supervisor.ledger.snapshot.bar(request.kvseal.holder):
            requests.set_apart(request)
            if self._storage and not request.kv.holds_kv:
                # What was fetched for it goes too.
                self.tree_cache.finish(request.cache_request_handle, CacheRequestOutcome.ABORT)

    def _end_slow_grammars(self) -> None:
        running = (one for one in requests.live(self) if not (one.finished() or one.to_finish))
        if not (constrained := {one.rid: one for one in running if one.grammar is not None}):
            return
        # The first rank's clock decides, or the ranks would end different requests.
        slow = None if self.tp_group.rank_in_group else grammars.too_slow(constrained.values())
        for request_id in self.tp_group.broadcast_object(slow):
            constrained[request_id].to_finish = FINISH_ABORT(TOO_SLOW, HTTPStatus.BAD_REQUEST)

    # Batches

    def get_new_batch_prefill(self, running: Any) -> Any:
        if self.waiting_queue and self.supervisor.ledger.snapshot.policy.scrub == "Immediate":
            self._tracker.settle()  # or a node whose count has just reached zero could be hit
        planned = self._batching.prefill(running, super().get_new_batch_prefill)
        return planned or NextBatchPlan(batch_to_run=None, running_batch=running)

    def get_prefill_adder_class(self) -> Any:
        in_turn = self.supervisor.per_boundary
        return self._batching.adder if in_turn else super().get_prefill_adder_class()

    def update_running_batch(self, running: Any) -> Any:
        if not self.supervisor.per_boundary:
            return super().update_running_batch(running)
        return self._batching.decode(running, super().update_running_batch)

    # Steps

    def run_batch(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._steps.check(batch)
        result = super().run_batch(batch, *args, **kwargs)
        self._batching.launched(batch)
        return result

    def process_batch_result(self, batch: Any, result: Any) -> None:
        self._steps.confirm()
        super().process_batch_result(batch, result)

    def on_idle(self) -> None:
        self._steps.on_idle()
        super().on_idle()

    def _scrub_and_load(self, load: Callable[[], Any]) -> Any:
        """Zero a load's pages in a step of their own, since it begins before its batch does."""
        if self.tree_cache.cache_controller.load_queue:
            self._tracker.read_moves()
            self._steps.scrub()
        return load()

    def _check_unless_violated(self, check: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if self.supervisor.violated else check(*args, **kwargs)
