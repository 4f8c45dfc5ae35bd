"""SGLang's scheduler, with the ledger around each step.

Nothing that a request does may raise here, because that would stop the engine for every tenant.
"""

import itertools
import logging
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import numpy as np
from sglang.srt.managers.io_struct import SetInternalStateReqOutput
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import AddReqResult, NextBatchPlan, Scheduler
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome
from sglang.srt.runtime_context import get_parallel

from kvseal.core.pod import Pod
from kvseal.engines.api.admission import BAD_SALT
from kvseal.engines.grammars.pace import TOO_SLOW
from kvseal.engines.launch import fatal
from kvseal.engines.patches import replace, require
from kvseal.engines.sglang import grammars, pool, redaction, resolved
from kvseal.engines.sglang.batching import Batching, boundary
from kvseal.engines.sglang.link import Call
from kvseal.engines.sglang.offload import beliefs
from kvseal.engines.sglang.requests import Admitted, set_apart
from kvseal.engines.sglang.settings import SGLANG
from kvseal.engines.sglang.steps import Steps, shared_board
from kvseal.engines.sglang.tracker import PoolTracker
from kvseal.state import metrics
from kvseal.state.report import Report, Status, Violation
from kvseal.state.salts import SaltVerifier
from kvseal.state.snapshot import RESERVED_LABEL, Cause, PolicySnapshot

log = logging.getLogger(__name__)

BEAMS = "beam search is refused: a beam has rows that belong to no request"
STOPPED = "kvseal stopped the request"
# A method that SGLang had renamed would never be called, and nothing else would say so.
HOOKS = """
    init_model_config run_event_loop set_internal_state flush_cache _create_generation_req
    _add_request_to_queue get_new_batch_prefill get_prefill_adder_class update_running_batch
    run_batch process_batch_result on_idle
"""
# Nor would anything say that it no longer reads one of these, which kvseal sets.
REQUEST_FIELDS = ("cache_salt", "_user_cache_salt", "skip_radix_cache_insert", "to_finish")


class SealedScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with fatal.recording(), SGLANG.hooking("scheduler"):
            require(Scheduler, *HOOKS.split())
            require(Req, *REQUEST_FIELDS)
            require(ScheduleBatch, "prepare_for_decode")
            super().__init__(*args, **kwargs)
            self._attach()
        # Not before, or it would hide why a start failed.
        redaction.install()

    def init_model_config(self) -> None:
        super().init_model_config()
        resolved.check_model(self.model_config)

    def _attach(self) -> None:
        self._now, self._arrivals = 0.0, itertools.count()
        self._salts = SaltVerifier(Pod.from_env().provenance.revision, lambda: self._now)
        scrubber = pool.scrubber(self.token_to_kv_pool_allocator)
        self._tracker = PoolTracker(self.tree_cache, self._live, lambda: self._now)
        self._ledger = self._tracker.ledger
        board, rank = (
            shared_board(self.tp_group, self.req_to_token_pool.size),
            self.tp_group.rank_in_group,
        )
        self._steps = Steps(self, self._ledger, scrubber, board, rank)
        # Every rank comes to the same counts and incidents, so one speaks for all.
        self._report = None if rank else Report(self._ledger, board)
        self._batching = Batching(self)
        self.grammars = grammars.Grammars(self.grammar_manager, lambda: self._now)
        self._adder = self._in_turn(super().get_prefill_adder_class())
        require(type(self.invariant_checker), "run")  # which `_stop` replaces
        self._storage = None
        if controller := self.tree_cache.cache_controller:
            self._storage = controller.storage_backend
            beliefs.forget_what_does_not_load(self.tree_cache)
            self._load, controller.start_loading = controller.start_loading, self._scrub_and_load

    def run_event_loop(self) -> None:
        try:
            super().run_event_loop()
        finally:
            self._steps.zero_pool()
            if self._storage:
                self._storage.staging.zero_all()
            log.info("zeroed the KV pool")

    # What the API process asks. `link` has the other end.

    def set_internal_state(self, message: Any) -> Any:
        self._tracker.settle()
        answer = None
        match message.server_args:
            case PolicySnapshot() as snapshot:
                self._follow(snapshot)
            case Call(name, now):
                self._now = now
                answer = SetInternalStateReqOutput(
                    updated=(get_parallel().dp_rank or 0, self._answer(name))
                )
        self._tracker.settle()
        return answer

    def _answer(self, call: str) -> object:
        match call:
            case "attach":
                return {"page": self.page_size, "caching": not self.disable_radix_cache}
            case "tick":
                return self._tick()
            case "evidence":
                return self._report and self._report.evidence()
            case _:
                self._ledger.purge_reserved()
                return None

    def _tick(self) -> Status | None:
        self._ledger.expire()
        self.grammars.cache.follow(self._ledger.snapshot)
        self._end_slow_grammars()
        if self._report is None:
            self._ledger.take_tally()
            return None
        status = self._report.status()
        status["staleHeld"] += self._storage.staging.stale if self._storage else 0
        return status

    def _follow(self, snapshot: PolicySnapshot) -> None:
        self._salts.follow(snapshot.ring)
        self._ledger.follow(snapshot)
        self.grammars.cache.follow(snapshot)
        for request in self._live():
            self._set_apart_if_barred(request)
        if self._storage:
            self._storage.follow(snapshot)

    def flush_cache(self, *args: Any, **kwargs: Any) -> bool:
        """It would forget the pages and leave them as they are. A purge does the job."""
        return False

    # Requests

    def _create_generation_req(self, *args: Any, **kwargs: Any) -> Any:
        request = super()._create_generation_req(*args, **kwargs)
        if verified := self._salts.verify(request.cache_salt):
            request.kvseal = Admitted(*verified, next(self._arrivals))
            self._set_apart_if_barred(request)
        return request

    def _add_request_to_queue(self, request: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(request, "kvseal"):
            self._reject_bad_request(request, BAD_SALT)
        elif request.sampling_params.beam_width:
            self._reject_bad_request(request, BEAMS)
        else:
            super()._add_request_to_queue(request, *args, **kwargs)

    def _live(self) -> Iterator[Any]:
        requests = itertools.chain(*self.request_lists().values())
        return (request for request in requests if hasattr(request, "kvseal"))

    def _set_apart_if_barred(self, request: Any) -> None:
        if self._ledger.snapshot.bar(request.kvseal.salt, request.kvseal.identity):
            set_apart(request)
            if self._storage and not request.kv.holds_kv:
                # What was fetched for it goes too.
                self.tree_cache.finish(request.cache_request_handle, CacheRequestOutcome.ABORT)

    def _end_slow_grammars(self) -> None:
        running = (one for one in self._live() if not (one.finished() or one.to_finish))
        if not (constrained := {one.rid: one for one in running if one.grammar is not None}):
            return
        # The first rank's clock decides, or the ranks would end different requests.
        slow = None if self.tp_group.rank_in_group else grammars.too_slow(constrained.values())
        for request_id in self.tp_group.broadcast_object(slow):
            constrained[request_id].to_finish = FINISH_ABORT(TOO_SLOW, HTTPStatus.BAD_REQUEST)

    # Batches

    @property
    def _per_boundary(self) -> bool:
        return self._ledger.snapshot.policy.batching == "PerBoundary"

    def get_new_batch_prefill(self, running: Any) -> Any:
        if self.waiting_queue and self._ledger.snapshot.policy.scrub == "Immediate":
            self._tracker.settle()  # or a node whose count has just reached zero could be hit
        if not self._per_boundary:
            return super().get_new_batch_prefill(running)
        planned = self._batching.prefill(running, super().get_new_batch_prefill)
        return planned or NextBatchPlan(batch_to_run=None, running_batch=running)

    def get_prefill_adder_class(self) -> Any:
        return self._adder if self._per_boundary else super().get_prefill_adder_class()

    def _in_turn(self, adder: Any) -> type:
        require(adder, "add_one_req", "preempt_to_schedule")
        may_start = self._batching.may_start

        class InTurn(adder):  # type: ignore[misc]
            def add_one_req(self, request: Any, *args: Any, **kwargs: Any) -> Any:
                if not may_start(request):
                    return AddReqResult.CONTINUE
                return super().add_one_req(request, *args, **kwargs)

            def preempt_to_schedule(self, request: Any, *args: Any, **kwargs: Any) -> Any:
                return may_start(request) and super().preempt_to_schedule(request, *args, **kwargs)

        return InTurn

    def update_running_batch(self, running: Any) -> Any:
        if not self._per_boundary:
            return super().update_running_batch(running)
        return self._batching.decode(running, super().update_running_batch)

    # Steps

    def run_batch(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._before(batch)
        result = super().run_batch(batch, *args, **kwargs)
        self._batching.give_back(batch)
        return result

    def process_batch_result(self, batch: Any, result: Any) -> None:
        step, violations = self._steps.confirm()
        if violations:
            # First, for SGLang then throws away what the step made for these requests.
            self._stop(violations, step)
        super().process_batch_result(batch, result)

    def on_idle(self) -> None:
        if self._tracker.unsettled:
            self._tracker.settle()
            self._steps.forget_requests()
        if self._tracker.suspect and self.is_fully_idle():
            self._tracker.free_orphans()
        self._steps.scrub()
        super().on_idle()

    def _scrub_and_load(self) -> Any:
        """A load begins before its batch does, so its pages are zeroed in a step of their own."""
        if self.tree_cache.cache_controller.load_queue:
            self._tracker.read_moves()
            self._steps.scrub()
        return self._load()

    def _before(self, batch: Any) -> None:
        tracker, violations = self._tracker, []
        tracker.settle()
        lengths = batch.seq_lens_cpu.numpy()
        if batch.forward_mode.is_extend():
            new_tokens = np.array(batch.extend_lens)
            for request in batch.reqs:
                if request.kvseal.ticket is None:
                    violations += tracker.seat(request)
                    self._count_prompt(request)
        else:
            new_tokens = np.ones_like(lengths)
        violations += tracker.claim(batch, lengths, new_tokens)
        if violations:
            tracker.settle()
        if self._per_boundary:
            # Should a later SGLang go round the hooks of `Batching`, requests fail and do not mix.
            strays = [one for one in batch.reqs if boundary(one) != self._batching.turn]
            violations += [Violation("scheduler", one.kvseal.ticket, None, None) for one in strays]
        if self._report and log.isEnabledFor(logging.DEBUG):
            log.debug(
                "batch %d: %s", self._ledger.step, " ".join(sorted({*map(boundary, batch.reqs)}))
            )
        self._steps.check(batch, lengths, new_tokens, violations)

    def _count_prompt(self, request: Any) -> None:
        label = request.kvseal.salt.tenant_label
        if self._report and not request.retracted_stain and label != RESERVED_LABEL:
            metrics.count_prompt(
                label,
                tokens=len(request.origin_input_ids),
                in_engine=request.cached_tokens_device,
                in_store=request.cached_tokens - request.cached_tokens_device,
                block=self.page_size,
            )

    def _stop(self, violations: list[Violation], batch: int) -> None:
        tracker, tickets = self._tracker, dict.fromkeys(one.ticket for one in violations)
        if self._report:
            for violation in violations:
                self._report.violation(violation, batch)
        if self._storage:
            self._storage.stop_saving()
        tracker.suspect = True
        # It would end the process for a lost page, and the fault would go with it.
        replace(type(self.invariant_checker), "run", lambda *_: None)
        tracker.settle()
        for ticket in tickets:
            # A long prompt's chunk goes into the tree before its step's check is read.
            written = [
                page for page in ticket.written if self._ledger.owner_of(page) is ticket.owner
            ]
            self._ledger.condemn(written, Cause.VIOLATION)
        self._ledger.wipe_null_block()
        tracker.settle()
        owners = {ticket.owner for ticket in tickets}
        for request in [one for one in self._live() if one.kvseal.ticket]:
            ticket = request.kvseal.ticket
            if ticket in tickets or (
                ticket.owner in owners and tracker.tree.holds_withdrawn(request)
            ):
                request.skip_radix_cache_insert = True
                reason = FINISH_ABORT(STOPPED, HTTPStatus.INTERNAL_SERVER_ERROR)
                self.request_retirer.abort(request, reason=reason, finished_reason=reason.to_json())
