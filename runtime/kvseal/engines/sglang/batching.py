"""`PerBoundary` batching in SGLang's scheduler, which has no hook for it.

SGLang admits and retracts with the whole running batch in view. Only for the length of a decode
step is one boundary's part of it taken out.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from sglang.srt.managers.scheduler import AddReqResult

from kvseal.engines.contract import Supervisor, Waiting
from kvseal.engines.patches import nothing
from kvseal.engines.sglang.patches import SCHEDULER


def boundary(request: Any) -> str:
    return str(request.kvseal.holder.salt.boundary_digest)


class Batching:
    def __init__(self, scheduler: Any, supervisor: Supervisor, adder: type) -> None:
        self._scheduler, self._turns = scheduler, supervisor.turns
        self._borrowed = False
        may_start = self._may_start

        class InTurn(adder):  # type: ignore[misc]
            def add_one_req(self, request: Any, *args: Any, **kwargs: Any) -> Any:
                if not may_start(request):
                    return AddReqResult.CONTINUE
                return super().add_one_req(request, *args, **kwargs)

            def preempt_to_schedule(self, request: Any, *args: Any, **kwargs: Any) -> Any:
                return may_start(request) and super().preempt_to_schedule(request, *args, **kwargs)

        self.adder = SCHEDULER.subclass(InTurn)

    def prefill(self, running: Any, plan: Callable[[Any], Any]) -> Any:
        """Begins a turn. Returns SGLang's plan, or None if no prompt may be read in it."""
        scheduler, chunked = self._scheduler, self._scheduler.chunked_req
        started = [*running.reqs, *filter(None, [chunked])]
        turn = self._turns.begin(map(boundary, started), _waiting(scheduler.waiting_queue))
        # SGLang goes on with a prompt that it has begun in any step that reads a prompt.
        if chunked and boundary(chunked) != turn:
            planned = None
        else:
            mixes, scheduler.is_mixed_chunk = scheduler.is_mixed_chunk, False
            planned = plan(running)
            scheduler.is_mixed_chunk = mixes
        # One that waits for the store does not lack room, and must not hold the others up.
        fetching = scheduler.tree_cache.ongoing_prefetch
        ready = (one for one in scheduler.waiting_queue if one.cache_request_handle not in fetching)
        self._turns.end(_waiting(ready))
        return planned

    def _may_start(self, request: Any) -> bool:
        return self._turns.may_start(boundary(request), request.kvseal.arrival)

    def decode(self, running: Any, make_room: Callable[[Any], Any]) -> Any:
        """This turn's part of the running batch, ready for its step."""
        SCHEDULER.replace(running, "prepare_for_decode", nothing)
        try:
            if make_room(running) is None:
                return None
        finally:
            del running.prepare_for_decode
        own = [at for at, one in enumerate(running.reqs) if boundary(one) == self._turns.turn]
        if not own:
            return None
        part = copy.copy(running)
        running.filter_batch(keep_indices=sorted({*range(len(running.reqs))} - {*own}))
        part.filter_batch(keep_indices=own)
        part.prepare_for_decode()
        self._borrowed = True
        return part

    def give_back(self, part: Any) -> None:
        """Put a turn's part back in the running batch. Call it once any batch is launched."""
        if self._borrowed:
            self._borrowed, rest = False, self._scheduler.running_batch
            self._scheduler.running_batch = whole = copy.copy(part)
            if not rest.is_empty():
                whole.merge_batch(rest)


def _waiting(requests: Iterable[Any]) -> list[Waiting]:
    return [Waiting(one.kvseal.arrival, one.rid, boundary(one)) for one in requests]
