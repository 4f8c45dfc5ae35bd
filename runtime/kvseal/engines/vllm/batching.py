"""Fair shares and `PerBoundary` turns in vLLM's scheduler, which has no hook for either.

Requests stay in their queues, so that vLLM still counts them, and can pre-empt any. A running one
is passed over as it is for a pipeline's cadence, and a waiting one as while its grammar compiles.
"""

import contextlib
import itertools
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from vllm.v1.request import Request, RequestStatus

from kvseal.core.salt import Salt
from kvseal.engines.contract import FairShare, Supervisor, Ticket

QUEUED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)
_is_reading = operator.attrgetter("is_prefill_chunk")


class Batching:
    def __init__(self, scheduler: Any, supervisor: Supervisor, tickets: Mapping[str, Ticket]):
        self._scheduler, self._supervisor, self._tickets = scheduler, supervisor, tickets
        tenant_of, tokens_of = map(operator.attrgetter, ("kvseal_tenant", "num_tokens"))
        self._fair = FairShare(supervisor.weight_of, tenant_of, tokens_of)
        self._step_was_full = self._left_waiting = False
        self._spare_tokens = 0
        self._yield_adapters: set[str] = set()
        # The last step's tokens, by request and by tenant, if it was charged.
        self._charged: tuple[Mapping[str, int], Mapping[str, int]] = {}, {}

    def schedule(self, schedule: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Have vLLM choose a step, from the requests whose turn it is."""
        scheduler, fair = self._scheduler, self._fair
        # The queues' own lengths are slow to ask for.
        has_others = len(scheduler.requests) > len(scheduler.running)
        queued = has_others and bool(scheduler.waiting or scheduler.kv_holding_waiting)
        busy = self._step_was_full or (queued and not self._all_can_start())
        if busy or fair.busy:
            waiting = itertools.chain(scheduler.kv_holding_waiting, scheduler.waiting)
            fair.begin(waiting, scheduler.running, busy=busy)
        if not (fair.contended or self._supervisor.per_boundary):
            output = schedule(*args, **kwargs)
        else:
            with self._in_turn():
                held_back = self._share_fairly() if fair.contended else []
                if self._supervisor.per_boundary:
                    held_back += itertools.filterfalse(self._has_the_turn, scheduler.running)
                with self._passing_over(held_back):
                    output = schedule(*args, **kwargs)
            self._yield_adapters = set()
        if fair.contended:
            self._charge(output)
        elif self._charged[0]:
            self._charged = {}, {}
        self._spare_tokens = scheduler.max_num_scheduled_tokens - output.total_num_scheduled_tokens
        self._step_was_full = self._spare_tokens <= 0
        has_others = len(scheduler.requests) > len(scheduler.running)
        self._left_waiting = has_others and bool(scheduler.waiting)
        return output

    def may_start(self, request: Request, is_ready: Callable[[Request], bool]) -> bool:
        # A worker must hear that a request was pre-empted before it hears that it has resumed.
        if request.request_id in self._scheduler.reset_preempted_req_ids:
            return False
        # One that was blocked until now had no place in the order, and gets it in the next turn.
        return (
            self._has_the_turn(request)
            and is_ready(request)
            and not self._is_barred(request)
            and self._adapter_fits(request)
        )

    def _all_can_start(self) -> bool:
        """Whether all who wait have just come, and plainly fit. Their order is then no matter."""
        scheduler, supervisor = self._scheduler, self._supervisor
        if self._left_waiting or scheduler.kv_holding_waiting or scheduler.lora_config:
            return False
        requests = len(scheduler.running) + len(scheduler.waiting)
        if requests > scheduler.max_num_active_reqs or supervisor.per_boundary:
            return False
        tokens = sum(one.num_tokens for one in scheduler.waiting)
        blocks = sum(tokens // pool.block_size + requests for pool in supervisor.pools)
        return bool(tokens <= self._spare_tokens and blocks <= self._free_blocks())

    def _charge(self, output: Any) -> None:
        """Most steps are the same as the last. A new request could have an old one's id."""
        scheduled, (last, by_tenant) = output.num_scheduled_tokens, self._charged
        if scheduled != last or output.scheduled_new_reqs:
            requests = map(self._scheduler.requests.get, scheduled)
            by_tenant = self._fair.tokens_by_tenant(requests, scheduled.values())
            self._charged = scheduled.copy(), by_tenant
        self._fair.charge(by_tenant)

    def _share_fairly(self) -> list[Request]:
        """Make room, and put the queues in order. Returns those that must sit this step out."""
        scheduler, fair, running = self._scheduler, self._fair, self._scheduler.running
        if scheduler.lora_config:
            self._yield_adapters = fair.ahead_of(lambda one: not self._adapter_fits(one))
        for victim in fair.make_room(
            running,
            seats_full=len(running) >= scheduler.max_num_active_reqs,
            tokens_short=self._tokens_short,
            could_start=lambda one: self._has_the_turn(one) and self._adapter_fits(one),
        ):
            running.remove(victim)
            scheduler._preempt_request(victim, time.monotonic())
        # vLLM pre-empts from the end of its list, and spends a step's tokens from the start.
        if self._free_blocks() < len(running):
            _sort(running, fair.standings(running))
        elif self._step_was_full:
            _sort(running, zip(map(_is_reading, running), fair.standings(running), strict=True))
        if (seats := scheduler.max_num_active_reqs - len(running)) <= 0:
            return []
        holding = set(scheduler.kv_holding_waiting)
        first = list(itertools.islice((one for one in fair.order() if one not in holding), seats))
        scheduler.waiting.remove_requests(first)
        scheduler.waiting.prepend_requests(reversed(first))
        # A long prompt gives up every other step to one who has had less, and has room to start.
        if not (first and self._step_was_full and scheduler.current_step % 2):
            return []
        ahead = (
            one for one in running if one.is_prefill_chunk and fair.has_had_no_more(first[0], one)
        )
        return [] if self._tokens_short(first[0]) else list(ahead)

    def _free_blocks(self) -> int:
        return int(self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks())

    def _tokens_short(self, request: Request) -> int:
        """How many tokens of running requests would have to go for its blocks to be free."""
        if not _needs_room(request):
            return 0
        tokens, pools = request.num_tokens, self._supervisor.pools
        needed = sum(tokens // one.block_size + 1 - one.first_needed(tokens) for one in pools)
        return math.ceil(max(needed - self._free_blocks(), 0) / needed * int(tokens))

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Begin and end a boundary's turn, under `PerBoundary`."""
        if not self._supervisor.per_boundary:
            yield
            return
        turns = self._supervisor.turns
        requests = [one for one in self._scheduler.requests.values() if not one.is_finished()]
        ordered = dict.fromkeys([*(self._fair.order() if self._fair.contended else ()), *requests])
        waiting = [(one, self._salt(one)) for one in ordered if _needs_room(one)]
        turns.begin((self._salt(one) for one in requests if not _needs_room(one)), waiting)
        yield
        turns.end(one for one, _ in waiting if _needs_room(one))

    def _has_the_turn(self, request: Request) -> bool:
        supervisor = self._supervisor
        return not supervisor.per_boundary or (
            self._salt(request).boundary_digest == supervisor.turns.turn
        )

    def _is_barred(self, request: Request) -> bool:
        """Whether it must leave room, or an adapter's slot, to a request that goes before it."""
        if request.lora_request and request.kvseal_tenant in self._yield_adapters:
            return True
        supervisor = self._supervisor
        in_turn = supervisor.per_boundary and _needs_room(request)
        return in_turn and not supervisor.turns.may_start(request)

    @contextlib.contextmanager
    def _passing_over(self, requests: list[Request]) -> Iterator[None]:
        cadence = {one: one.next_decode_eligible_step for one in requests}
        for one in cadence:
            one.next_decode_eligible_step = self._scheduler.current_step + 2
        try:
            yield
        finally:
            for one, step in cadence.items():
                one.next_decode_eligible_step = step

    def _adapter_fits(self, request: Request) -> bool:
        """Whether all running requests' adapters fit. vLLM may count only this step's."""
        if request.lora_request is None:
            return True
        together = (*self._scheduler.running, request)
        adapters = {one.lora_request.lora_int_id for one in together if one.lora_request}
        return bool(len(adapters) <= self._scheduler.lora_config.max_loras)

    def _salt(self, request: Request) -> Salt:
        return self._tickets[request.request_id].owner.holder.salt


def _sort(requests: list[Request], keys: Iterable[Any]) -> None:
    """A key function would be a Python call for each request."""
    pairs = sorted(zip(keys, requests, strict=True), key=operator.itemgetter(0))
    requests[:] = map(operator.itemgetter(1), pairs)


def _needs_room(request: Request) -> bool:
    return request.status in QUEUED and not request.num_computed_tokens
