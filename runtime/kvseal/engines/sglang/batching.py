"""Fair shares and `PerBoundary` turns in SGLang's scheduler, which has no hook for either.

SGLang admits and retracts with the whole running batch in view. Only for the length of a decode
step is one boundary's part of it taken out.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from sglang.srt.managers.scheduler import AddReqResult

from kvseal.engines.contract import FairShare, Supervisor
from kvseal.engines.patches import nothing
from kvseal.engines.sglang.patches import SCHEDULER

_arrival_of, _tenant_of, _salt_of = (
    operator.attrgetter(f"kvseal.{name}") for name in ("arrival", "tenant", "holder.salt")
)


class Batching:
    def __init__(self, scheduler: Any, supervisor: Supervisor, adder: type) -> None:
        self._scheduler, self._supervisor, self._turns = scheduler, supervisor, supervisor.turns
        self._fair = FairShare(supervisor.weight_of, _tenant_of, operator.attrgetter("seqlen"))
        self._borrowed = self._read_a_prompt = False
        self._first: Any = None
        self._first_has_room = False
        self._yield_adapters: set[str] = set()
        SCHEDULER.wrap(scheduler, "can_schedule_lora_req", self._adapter_fits)
        SCHEDULER.wrap(scheduler.schedule_planner, "calc_priority", self._in_fair_order)
        SCHEDULER.wrap(scheduler.schedule_planner, "chunked_req_limit", self._leave_tokens)
        may_start = self._turns.may_start

        class InTurn(adder):  # type: ignore[misc]
            def add_one_req(self, request: Any, *args: Any, **kwargs: Any) -> Any:
                if not may_start(request):
                    return AddReqResult.CONTINUE
                return super().add_one_req(request, *args, **kwargs)

            def preempt_to_schedule(self, request: Any, *args: Any, **kwargs: Any) -> Any:
                return may_start(request) and super().preempt_to_schedule(request, *args, **kwargs)

        self.adder = SCHEDULER.subclass(InTurn)

    def prefill(self, running: Any, plan: Callable[[Any], Any]) -> Any:
        """Begin a step. Returns SGLang's plan, or None if no prompt may be read in it."""
        scheduler, fair, chunked = self._scheduler, self._fair, self._scheduler.chunked_req
        busy = bool(chunked or scheduler.waiting_queue)
        if not (busy or fair.busy or self._supervisor.per_boundary):
            return plan(running)
        started = [*running.reqs, *filter(None, [chunked])]
        # By arrival, so that one that was retracted goes before the rest of its tenant's.
        waiting = sorted(scheduler.waiting_queue, key=_arrival_of)
        fair.begin(waiting, started, busy=busy)
        first = next(fair.order(), None) if fair.contended else None
        if first is not self._first:
            self._first, running.batch_is_full = first, False  # it may fit where the last did not
        if scheduler.enable_lora:
            self._yield_adapters = fair.ahead_of(functools.partial(self._lacks_a_slot, started))
        if self._supervisor.per_boundary:
            return self._in_turn(running, plan, started, fair.order() if first else waiting)
        self._make_room(running)
        return None if self._owes_a_decode(running, chunked or first) else plan(running)

    def _in_turn(
        self, running: Any, plan: Callable[[Any], Any], started: list[Any], waiting: Iterable[Any]
    ) -> Any:
        scheduler, chunked = self._scheduler, self._scheduler.chunked_req
        turn = self._turns.begin(map(_salt_of, started), [(one, _salt_of(one)) for one in waiting])
        # SGLang goes on with a prompt that it has begun in any step that reads a prompt.
        if chunked and _salt_of(chunked).boundary_digest != turn:
            planned = None
        else:
            self._make_room(running, self._turns.may_start)
            mixes, scheduler.is_mixed_chunk = scheduler.is_mixed_chunk, False
            planned = plan(running)
            scheduler.is_mixed_chunk = mixes
        # One that waits for the store does not lack room, and must not hold the others up.
        fetching = scheduler.tree_cache.ongoing_prefetch
        self._turns.end(
            r for r in scheduler.waiting_queue if r.cache_request_handle not in fetching
        )
        return planned

    def _owes_a_decode(self, running: Any, reader: Any) -> bool:
        """Whether prompts must wait a step. SGLang decodes nothing while it has one to read."""
        if not (self._fair.contended and self._read_a_prompt and reader):
            return False
        return any(self._fair.has_had_no_more(one, than=reader) for one in running.reqs)

    def _make_room(self, running: Any, could_start: Callable[[Any], bool] = bool) -> None:
        """SGLang says that memory is short only by `batch_is_full`, once a request has failed."""
        scheduler = self._scheduler
        if not self._first:
            return
        started = len(running.reqs) + bool(scheduler.chunked_req)
        seats_full = scheduler.get_num_allocatable_reqs(started) <= 0
        victims = self._fair.make_room(
            [one for one in running.reqs if not one.finished() and one.resumable_by_reprefill],
            seats_full=seats_full,
            tokens_short=lambda one: one.seqlen * (running.batch_is_full and one is self._first),
            could_start=could_start,
        )
        if victims:
            self._retract(running, victims)
        self._first_has_room = bool(victims) or not (seats_full or running.batch_is_full)

    def _retract(self, running: Any, victims: list[Any]) -> None:
        scheduler = self._scheduler
        for one in victims:
            scheduler.request_retirer.retract(one, evict_for_req_count=0, offload_kv=False)
        running.filter_batch(
            keep_indices=[n for n, r in enumerate(running.reqs) if r not in victims]
        )
        running.batch_is_full = False
        # The queue's limit is for newcomers. It would end these, in the middle of their answers.
        limit, scheduler.max_queued_requests = scheduler.max_queued_requests, None
        for one in victims:
            scheduler._add_request_to_queue(one, is_retracted=True)
        scheduler.max_queued_requests = limit

    def _lacks_a_slot(self, started: list[Any], request: Any) -> bool:
        adapters = {one.lora_id for one in (*started, request)}
        return not self._scheduler.tp_worker.model_runner.lora_manager.validate_lora_batch(adapters)

    def _adapter_fits(self, fits: Callable[[Any, Any], bool], request: Any, running: Any) -> bool:
        return _tenant_of(request) not in self._yield_adapters and fits(request, running)

    def _in_fair_order(self, order: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> Any:
        own = order(*args, **kwargs)
        if not self._fair.contended:
            return own
        present = set(own)
        return list(dict.fromkeys([*filter(present.__contains__, self._fair.order()), *own]))

    def _leave_tokens(
        self, limit: Any, chunked: Any, queue: Any, budget: int, page: int, **more: Any
    ) -> Any:
        """Have a long prompt leave part of its step to a short one of a tenant who has had less."""
        first = None if self._supervisor.per_boundary else self._first
        is_owed = first and self._first_has_room and self._fair.has_had_no_more(first, than=chunked)
        left = (budget - self._first.seqlen) // page * page if is_owed else 0
        return left if left > 0 else limit(chunked, queue, budget, page, **more)

    def decode(self, running: Any, make_room: Callable[[Any], Any]) -> Any:
        """This turn's part of the running batch, ready for its step."""
        SCHEDULER.replace(running, "prepare_for_decode", nothing)
        try:
            if make_room(running) is None:
                return None
        finally:
            del running.prepare_for_decode
        salts = enumerate(map(_salt_of, running.reqs))
        own = [at for at, salt in salts if salt.boundary_digest == self._turns.turn]
        if not own:
            return None
        part = _copy(running)
        running.filter_batch(keep_indices=sorted({*range(len(running.reqs))} - {*own}))
        part.filter_batch(keep_indices=own)
        part.prepare_for_decode()
        self._borrowed = True
        return part

    def launched(self, part: Any) -> None:
        """Count a batch's tokens, and put a turn's part back in the running batch."""
        # With data-parallel attention a decode is run as a prompt if another group reads one.
        self._read_a_prompt = part.forward_mode.is_extend() and part.decoding_reqs is not part.reqs
        if self._fair.contended:
            tokens = part.extend_lens if self._read_a_prompt else [1] * len(part.reqs)
            self._fair.charge(self._fair.tokens_by_tenant(part.reqs, tokens))
        if self._borrowed:
            self._borrowed, rest = False, self._scheduler.running_batch
            self._scheduler.running_batch = whole = _copy(part)
            # A pipeline would drop this step's tokens only later, and from the part alone.
            whole.input_ids = None
            if not rest.is_empty():
                whole.merge_batch(rest)


def _copy(batch: Any) -> Any:
    """SGLang filters and merges what a draft has guessed in place."""
    twin = copy.copy(batch)
    twin.spec_info = copy.copy(batch.spec_info)
    return twin
