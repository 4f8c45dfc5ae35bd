"""`PerBoundary` batching in vLLM's scheduler, which has no hook for it.

Requests stay in their queues, so that vLLM can still pre-empt any of them. A running one is passed
over as it is for a pipeline's cadence, and a waiting one as it is while its grammar compiles.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from vllm.v1.request import Request, RequestStatus

from kvseal.state.ledger import Ticket
from kvseal.state.turns import BoundaryRoundRobin, Waiting

QUEUED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class Batching:
    def __init__(self, scheduler: Any, tickets: Mapping[str, Ticket]) -> None:
        self._scheduler = scheduler
        self._tickets = tickets
        self._turns = BoundaryRoundRobin()
        self._is_ready = scheduler._handle_blocked_waiting_request
        self._turn: str | None = None

    @contextlib.contextmanager
    def one_boundary(self) -> Iterator[str | None]:
        scheduler = self._scheduler
        requests = [one for one in scheduler.requests.values() if not one.is_finished()]
        waiting = {one: self._waiting(one) for one in requests if _needs_room(one)}
        active = (self._boundary(one) for one in requests if one not in waiting)
        self._turn = turn = self._turns.begin(active, list(waiting.values()))
        others = [one for one in scheduler.running if self._boundary(one) != turn]
        cadence = [one.next_decode_eligible_step for one in others]
        for one in others:
            one.next_decode_eligible_step = scheduler.current_step + 2
        scheduler._handle_blocked_waiting_request = self._may_start
        try:
            yield turn
        finally:
            scheduler._handle_blocked_waiting_request = self._is_ready
            for one, step in zip(others, cadence, strict=True):
                one.next_decode_eligible_step = step
        self._turns.end(w for one, w in waiting.items() if w.boundary == turn and _needs_room(one))

    def _may_start(self, request: Request) -> bool:
        return (
            self._boundary(request) == self._turn
            and self._is_ready(request)
            and (not _needs_room(request) or self._turns.admits(request.arrival_time))
            and self._adapter_fits(request)
        )

    def _adapter_fits(self, request: Request) -> bool:
        """vLLM may count only this step's adapters, and would stop on a return to `Shared`."""
        if request.lora_request is None:
            return True
        together = (*self._scheduler.running, request)
        adapters = {one.lora_request.lora_int_id for one in together if one.lora_request}
        return bool(len(adapters) <= self._scheduler.lora_config.max_loras)

    def _boundary(self, request: Request) -> str:
        return self._tickets[request.request_id].owner.salt.boundary_digest

    def _waiting(self, request: Request) -> Waiting:
        return Waiting(request.arrival_time, request.request_id, self._boundary(request))


def _needs_room(request: Request) -> bool:
    return request.status in QUEUED and not request.num_computed_tokens
