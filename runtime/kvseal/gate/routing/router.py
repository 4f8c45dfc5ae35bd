"""This replica's load, and the order in which a request asks the replicas for room.

Each replica judges its own room, since only it knows its load exactly. What a gate has heard of
the others gives it the mean, and spares it offers that would be declined.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

from kvseal.gate import limits, metrics
from kvseal.gate.routing.offer import Claim
from kvseal.gate.routing.placement import has_room, ranking
from kvseal.gate.routing.siblings import Sibling, Siblings
from kvseal.gate.tenants import counted


class Router:
    def __init__(self, own: str, siblings: Siblings) -> None:
        self.load = 0
        self._own, self._siblings = own, siblings
        self._running: Counter[bytes | None] = Counter()
        metrics.MEAN_LOAD.set_function(lambda: self._mean(siblings.ready()))

    @contextlib.contextmanager
    def running(self, key: bytes | None) -> Iterator[None]:
        """Count a request as served here, for this block."""
        self.load += 1
        try:
            with counted(self._running, key):
                yield
        finally:
            self.load -= 1

    def has_room(self, claim: Claim) -> bool:
        if claim.mean is None:
            return True
        # In a burst, the gate that has heard of more of it is nearer the truth.
        mean = max(claim.mean, self._mean(self._siblings.ready()))
        return has_room(self.load, mean, home=claim.home, running=claim.key in self._running)

    def candidates(
        self, key: bytes | None, holder: str | None = None
    ) -> Iterator[tuple[Sibling | None, Claim]]:
        """Whom to ask in turn, where None is this replica. It is always among them.

        `holder` served the conversation's last turn, and so is its home whatever the key says.
        """
        siblings = self._siblings.ready()
        ranked = ranking(key, [self._own, *siblings]) if key else [self._own, *_by_load(siblings)]
        if key and holder in ranked:
            ranked.insert(0, ranked.pop(ranked.index(holder)))
        asked: set[str] = set()
        mean = self._mean(siblings)
        for rank, name in enumerate(ranked):
            sibling, home = siblings.get(name), bool(key and not rank)
            # A home is asked whatever we last heard of it, since a miss costs more than an offer.
            if not sibling or (sibling.ready and (home or has_room(sibling.load, mean))):
                yield sibling, Claim(key, home, mean)
                asked.update([name] if sibling else [])
                mean = self._mean(siblings)
            if len(asked) == limits.OFFERS:
                break
        # The bound spreads load, and never refuses a request.
        yield None, Claim(key)
        siblings = self._siblings.ready()
        # One that has declined may have done so for a tenant's cap or key, and would again.
        last = sorted(_by_load(siblings), key=asked.__contains__)[: limits.OFFERS]
        for name in _by_load({name: siblings[name] for name in last}):
            yield siblings[name], Claim(key)

    def _mean(self, siblings: dict[str, Sibling]) -> float:
        return (self.load + sum(one.load for one in siblings.values())) / (1 + len(siblings))


def _by_load(siblings: dict[str, Sibling]) -> list[str]:
    return sorted(siblings, key=lambda name: siblings[name].load)
