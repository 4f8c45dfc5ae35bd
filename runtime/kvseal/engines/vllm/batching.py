"""`PerBoundary` batching in vLLM's scheduler, which has no hook for it.

Requests stay in their queues, so that vLLM can still pre-empt any of them. A running one is passed
over as it is for a pipeline's cadence, and a waiting one as it is while its grammar compiles.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vllm.v1.request import Request, RequestStatus

from kvseal.engines.contract import Supervisor, Ticket, Waiting

QUEUED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class Batching:
    def __init__(self, scheduler: Any, supervisor: Supervisor, tickets: Mapping[str, Ticket]):
        self._scheduler, self._supervisor, self._tickets = scheduler, supervisor, tickets

    @contextlib.contextmanager
    def one_boundary(self) -> Iterator[None]:
        scheduler, turns = self._scheduler, self._supervisor.turns
        requests = [one for one in scheduler.requests.values() if not one.is_finished()]
        waiting = {one: self._waiting(one) for one in requests if _needs_room(one)}
        active = (self._boundary(one) for one in requests if one not in waiting)
        turn = turns.begin(active, list(waiting.values()))
        others = [one for one in scheduler.running if self._boundary(one) != turn]
        cadence = [one.next_decode_eligible_step for one in others]
        for one in others:
            one.next_decode_eligible_step = scheduler.current_step + 2
        try:
            yield
        finally:
            for one, step in zip(others, cadence, strict=True):
                one.next_decode_eligible_step = step
        turns.end(its for one, its in waiting.items() if _needs_room(one))

    def may_start(self, request: Request, is_ready: Callable[[Request], bool]) -> bool:
        if not self._supervisor.per_boundary:
            return is_ready(request)
        turns, boundary = self._supervisor.turns, self._boundary(request)
        return (
            boundary == turns.turn
            and is_ready(request)
            and (not _needs_room(request) or turns.may_start(boundary, request.arrival_time))
            and self._adapter_fits(request)
        )

    def _adapter_fits(self, request: Request) -> bool:
        """Whether all running requests' adapters fit. vLLM may count only this step's."""
        if request.lora_request is None:
            return True
        together = (*self._scheduler.running, request)
        adapters = {one.lora_request.lora_int_id for one in together if one.lora_request}
        return bool(len(adapters) <= self._scheduler.lora_config.max_loras)

    def _boundary(self, request: Request) -> str:
        return self._tickets[request.request_id].boundary

    def _waiting(self, request: Request) -> Waiting:
        return Waiting(request.arrival_time, request.request_id, self._boundary(request))


def _needs_room(request: Request) -> bool:
    return request.status in QUEUED and not request.num_computed_tokens
