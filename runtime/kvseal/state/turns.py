"""`PerBoundary` batching: which boundary has the next step."""

from collections.abc import Iterable, Sequence
from typing import Any

from kvseal.core.salt import Salt


class BoundaryRoundRobin:
    """Gives steps to tenants in turn, and a tenant's steps to its boundaries in turn.

    A request that found no room in its own turn bars those that are after it in the order, until
    it has started. Otherwise a stream of another boundary's small requests could keep it out.
    """

    def __init__(self) -> None:
        self.turn: str | None = None
        self._rotation: dict[str, dict[str, None]] = {}
        self._unplaced: set[Any] = set()
        self._admitted: dict[Any, Salt] = {}

    def begin(self, active: Iterable[Salt], waiting: Sequence[tuple[Any, Salt]]) -> str | None:
        """Whose step it is, given the salts of started requests, and the rest in their order."""
        first = next((at for at, (one, _) in enumerate(waiting) if one in self._unplaced), None)
        self._unplaced.intersection_update(one for one, _ in waiting)
        self._admitted = dict(waiting if first is None else waiting[: first + 1])
        ready: dict[str, dict[str, None]] = {}
        for salt in (*active, *self._admitted.values()):
            ready.setdefault(salt.tenant_label, {})[salt.boundary_digest] = None
        rotation = {
            tenant: dict.fromkeys(_in_order(ready[tenant], self._rotation.get(tenant, ())))
            for tenant in _in_order(ready, self._rotation)
        }
        self._rotation, self.turn = rotation, None
        if rotation:
            tenant = next(iter(rotation))
            rotation[tenant] = boundaries = rotation.pop(tenant)
            self.turn = next(iter(boundaries))
            boundaries[self.turn] = boundaries.pop(self.turn)
        return self.turn

    def may_start(self, request: Any) -> bool:
        salt = self._admitted.get(request)
        return salt is not None and salt.boundary_digest == self.turn

    def end(self, still_waiting: Iterable[Any]) -> None:
        """End the turn, given the requests that still wait for room."""
        self._unplaced.update(filter(self.may_start, still_waiting))


def _in_order(ready: dict[str, Any], before: Iterable[str]) -> list[str]:
    """Newcomers go last, so that a stream of them cannot keep the others from their turns."""
    return list(dict.fromkeys([*(one for one in before if one in ready), *ready]))
