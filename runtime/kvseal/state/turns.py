"""`PerBoundary` batching: boundaries take steps in turn, and none is starved."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Waiting(NamedTuple):
    """A request that is ready to start. They sort from the one that has waited longest."""

    arrival: float
    request_id: str
    boundary: str


class BoundaryRoundRobin:
    """Gives steps to boundaries in turn. Scarce places in the batch, and memory, go by arrival.

    A request that found no room in its own turn bars later ones until it has started. Otherwise a
    stream of another boundary's small requests could keep it out for ever.
    """

    def __init__(self) -> None:
        self.turn: str | None = None
        self._order: dict[str, None] = {}
        self._unplaced: Waiting | None = None

    def begin(self, active: Iterable[str], waiting: Sequence[Waiting]) -> str | None:
        """Whose step it is. `active` has the boundaries whose requests have started."""
        if self._unplaced and self._unplaced not in waiting:
            self._unplaced = None
        ready = dict.fromkeys(active)
        ready |= {one.boundary: None for one in waiting if self._admits(one.arrival)}
        # Newcomers go last, so that a stream of them cannot keep the others from their turns.
        order = [boundary for boundary in self._order if boundary in ready]
        order += [boundary for boundary in ready if boundary not in self._order]
        self._order = dict.fromkeys(order[1:] + order[:1])
        self.turn = order[0] if order else None
        return self.turn

    def may_start(self, boundary: str, arrival: float) -> bool:
        return boundary == self.turn and self._admits(arrival)

    def _admits(self, arrival: float) -> bool:
        return self._unplaced is None or arrival <= self._unplaced.arrival

    def end(self, unplaced: Iterable[Waiting]) -> None:
        """End the turn, given the requests that still wait for room."""
        unplaced = [one for one in unplaced if one.boundary == self.turn]
        self._unplaced = min(filter(None, (self._unplaced, *unplaced)), default=None)
