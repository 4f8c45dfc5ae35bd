"""`PerBoundary` batching in SGLang's scheduler, which has no hook for it.

SGLang admits and retracts with the whole running batch in view. Only for the length of a decode
step is one boundary's part of it taken out.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from kvseal.state.turns import BoundaryRoundRobin, Waiting


def boundary(request: Any) -> str:
    return str(request.kvseal.salt.boundary_digest)


class Batching:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._turns = BoundaryRoundRobin()
        self.turn: str | None = None
        self._borrowed = False

    def prefill(self, running: Any, plan: Callable[[Any], Any]) -> Any:
        """Begins a turn. Returns SGLang's plan, or None if no prompt may be read in it."""
        scheduler, chunked = self._scheduler, self._scheduler.chunked_req
        started = [*running.reqs, *filter(None, [chunked])]
        self.turn = self._turns.begin(map(boundary, started), _waiting(scheduler.waiting_queue))
        # SGLang goes on with a prompt that it has begun in any step that reads a prompt.
        if chunked and boundary(chunked) != self.turn:
            planned = None
        else:
            mixes, scheduler.is_mixed_chunk = scheduler.is_mixed_chunk, False
            planned = plan(running)
            scheduler.is_mixed_chunk = mixes
        # One that waits for the store does not lack room, and must not hold the others up.
        fetching = scheduler.tree_cache.ongoing_prefetch
        ready = (one for one in scheduler.waiting_queue if one.cache_request_handle not in fetching)
        self._turns.end(one for one in _waiting(ready) if one.boundary == self.turn)
        return planned

    def may_start(self, request: Any) -> bool:
        return boundary(request) == self.turn and self._turns.admits(request.kvseal.arrival)

    def decode(self, running: Any, make_room: Callable[[Any], Any]) -> Any:
        """This turn's part of the running batch, ready for its step."""
        running.prepare_for_decode = lambda: None
        try:
            if make_room(running) is None:
                return None
        finally:
            del running.prepare_for_decode
        own = [at for at, request in enumerate(running.reqs) if boundary(request) == self.turn]
        if not own:
            return None
        part = copy.copy(running)
        running.filter_batch(keep_indices=sorted({*range(len(running.reqs))} - {*own}))
        part.filter_batch(keep_indices=own)
        part.prepare_for_decode()
        self._borrowed = True
        return part

    def give_back(self, part: Any) -> None:
        """Call it once any batch has been launched."""
        if self._borrowed:
            self._borrowed, rest = False, self._scheduler.running_batch
            self._scheduler.running_batch = whole = copy.copy(part)
            if not rest.is_empty():
                whole.merge_batch(rest)


def _waiting(requests: Iterable[Any]) -> list[Waiting]:
    return [Waiting(one.kvseal.arrival, one.rid, boundary(one)) for one in requests]
