"""Shares a busy engine between tenants, by the tokens that each is served and by its weight.

Each tenant has a count of tokens served, divided by its weight, and the lowest goes next. That is
the virtual token counter of Sheng et al., "Fairness in Serving Large Language Models" (OSDI 2024).
Requests can run for minutes, so there are three additions. A running request counts for what it is
about to be served. A tenant that finds no room takes it from one that has more than its share. And
a request that is too big for that lets others pass, until they have been served as much as it asks.
"""

import functools
import heapq
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

# How many steps of decoding a running request is counted for in advance.
HORIZON = 256
# Each tenant's running requests, the longest first, and its tokens.
Holdings = tuple[dict[str, list[Any]], Counter[str]]


class FairShare:
    """Call `begin` before each step is chosen, and `charge` once it is.

    `tenant_of` and `tokens_of` read one of the engine's own requests.
    """

    def __init__(
        self,
        weight_of: Callable[[str], int],
        tenant_of: Callable[[Any], str],
        tokens_of: Callable[[Any], int],
    ) -> None:
        self.busy = False
        """Whether the last step was. `begin` may be left out while neither that nor this is."""
        self.contended = False
        """Whether tenants compete in this step. If not, the engine's own order stands."""
        self.tenant_of, self._tokens_of = tenant_of, tokens_of
        self._weight_of = weight_of
        self._served: dict[str, float] = {}
        self._floor = 0.0
        self._weights: dict[str, int] = {}
        self._seats: Counter[str] = Counter()
        self._seated: list[Any] = []  # the requests that those were counted from
        self._queues: dict[str, list[Any]] = {}
        self._step = 0
        # For each tenant's first request: the step at which it may take room, and the next delay.
        self._patience: dict[Any, tuple[int, int]] = {}
        # Each tenant's first request, if it lacks memory and may take it from nobody.
        self._too_big: dict[str, Any] = {}

    def begin(self, waiting: Iterable[Any], running: Sequence[Any], *, busy: bool) -> None:
        """`busy` is whether any request waits, or a prompt fills whole steps."""
        queues: defaultdict[str, list[Any]] = defaultdict(list)
        if busy:
            for tenant, run in itertools.groupby(waiting, self.tenant_of):
                queues[tenant] += run
            self._count_seats(list(running))
        else:
            self._seats, self._seated = Counter(), []
        self.busy = busy
        was_contended, self.contended = self.contended, busy and len({*queues, *self._seats}) > 1
        if self.contended:
            self._step += 1
            self._weights = {tenant: self._weight_of(tenant) for tenant in (*queues, *self._seats)}
            self._catch_up(queues)
            firsts = (queue[0] for queue in queues.values())
            self._patience = {one: self._patience.get(one, (self._step, 1)) for one in firsts}
            self._too_big = {
                name: one for name, one in self._too_big.items() if one in self._patience
            }
            self._queues = queues
        elif was_contended:
            self._served, self._queues, self._patience, self._too_big = {}, {}, {}, {}
            self._floor = 0.0

    def tokens_by_tenant(self, requests: Iterable[Any], tokens: Iterable[int]) -> Counter[str]:
        """Add up a step's tokens. Most requests have as many as the rest of their tenant's."""
        totals: Counter[str] = Counter()
        alike = Counter(zip(map(self.tenant_of, requests), tokens, strict=True))
        for (tenant, each), count in alike.items():
            totals[tenant] += each * count
        return totals

    def charge(self, tokens: Mapping[str, int]) -> None:
        """Count each tenant's tokens in the step. Call it only if `contended`."""
        for tenant, weight in self._weights.items():
            self._served[tenant] += tokens.get(tenant, 0) / weight

    def standings(self, requests: Iterable[Any]) -> Iterator[float]:
        """How much each one's tenant has had, for its weight. The lowest should go first."""
        by_tenant = {tenant: self._standing(tenant) for tenant in self._weights}
        return map(by_tenant.__getitem__, map(self.tenant_of, requests))

    def has_had_no_more(self, request: Any, than: Any) -> bool:
        """Whether it is another tenant's, and one that has been served no more than that one."""
        tenant, other = self.tenant_of(request), self.tenant_of(than)
        return tenant != other and self._served[tenant] <= self._served[other]

    def order(self) -> Iterator[Any]:
        """The waiting requests, in the order in which they should start. A tenant's keep theirs."""
        served, too_big = self._served, self._too_big
        asked = (served[n] + self._tokens_of(one) / self._weights[n] for n, one in too_big.items())
        enough = min(asked, default=math.inf)
        ranked = (
            self._ranked(name, tie, last=name in too_big or served[name] >= enough)
            for tie, name in enumerate(self._queues)
        )
        return (request for _, request in heapq.merge(*ranked, key=operator.itemgetter(0)))

    def ahead_of(self, is_shut_out: Callable[[Any], bool]) -> set[str]:
        """The tenants that have been served more than one whose first request is shut out.

        It is for what many requests hold together, such as an adapter's slot. Nobody is pre-empted
        for that: those tenants start no more such requests, until it is free.
        """
        shut_out = (name for name, queue in self._queues.items() if is_shut_out(queue[0]))
        least = min(map(self._served.__getitem__, shut_out), default=math.inf)
        return {name for name, served in self._served.items() if served > least}

    def make_room(
        self,
        running: Sequence[Any],
        *,
        seats_full: bool,
        tokens_short: Callable[[Any], int],
        could_start: Callable[[Any], bool] = bool,
    ) -> list[Any]:
        """Which of these running requests to pre-empt, for a tenant that is under its share.

        `could_start` is whether a request would start now if it had room. One that still does not
        may be held up by its grammar, say. So it waits twice as long before each further try.
        """
        holdings, weights = functools.cache(lambda: self._holdings(running)), self._weights
        # Most steps take nothing from anybody, which these show without a search for each tenant.
        spare = max(((seats - 1) / weights[name] for name, seats in self._seats.items()), default=0)
        highest = max((self._standing(name, -1) for name in self._seats), default=-math.inf)
        for tenant in sorted(self._queues, key=self._standing):
            if seats_full and (self._seats[tenant] + 1) / weights[tenant] > spare:
                continue
            request = self._queues[tenant][0]
            due, delay = self._patience[request]
            if self._step < due or not could_start(request):
                continue
            victims = self._for_a_seat(request, running) if seats_full else []
            if not seats_full and (short := tokens_short(request)) > 0:
                if highest > self._standing(tenant):
                    victims = self._for_memory(request, short, holdings())
                if not victims:
                    self._too_big[tenant] = request
            if victims:
                self._too_big.pop(tenant, None)
                self._patience[request] = self._step + delay, 2 * delay
                return victims
        return []

    def _count_seats(self, running: list[Any]) -> None:
        """Look only at those that came or went. Comparing the lists touches no request."""
        if running != self._seated:
            # Never in a set's order: it settles ties, and each rank's scheduler must do so alike.
            came = itertools.filterfalse(set(self._seated).__contains__, running)
            went = itertools.filterfalse(set(running).__contains__, self._seated)
            self._seats.update(map(self.tenant_of, came))
            self._seats -= Counter(map(self.tenant_of, went))
            self._seated = running

    def _catch_up(self, queues: dict[str, list[Any]]) -> None:
        """Lift all who were not waiting to the least served of those who were: none saves up."""
        backlogged = (self._served[tenant] for tenant in self._queues if tenant in queues)
        self._floor = floor = min(backlogged, default=self._floor)
        in_debt = {tenant: served for tenant, served in self._served.items() if served > floor}
        self._served = dict.fromkeys(self._weights, floor) | in_debt

    def _standing(self, tenant: str, more_seats: int = 0) -> float:
        seats = self._seats[tenant] + more_seats
        return self._served[tenant] + HORIZON * seats / self._weights[tenant]

    def _ranked(self, tenant: str, tie: int, *, last: bool) -> Iterator[tuple[Any, Any]]:
        standing, weight = self._standing(tenant), self._weights[tenant]
        for request in self._queues[tenant]:
            yield (last, standing, tie), request
            standing += (HORIZON + self._tokens_of(request)) / weight

    def _for_a_seat(self, request: Any, running: Sequence[Any]) -> list[Any]:
        """The shortest request of the tenant with most seats, if it would still have more left."""
        tenant = self.tenant_of(request)
        deserved = (self._seats[tenant] + 1) / self._weights[tenant]
        left = {name: (seats - 1) / self._weights[name] for name, seats in self._seats.items()}
        able = [name for name in left if left[name] >= deserved and self._yields(name, 1, tenant)]
        if not able:
            return []
        richest = max(able, key=left.__getitem__)
        theirs = (one for one in reversed(running) if self.tenant_of(one) == richest)
        return heapq.nsmallest(1, theirs, key=self._tokens_of)

    def _holdings(self, running: Sequence[Any]) -> Holdings:
        held: defaultdict[str, list[Any]] = defaultdict(list)
        for one in sorted(running, key=self._tokens_of, reverse=True):
            held[self.tenant_of(one)].append(one)
        return held, Counter({name: sum(map(self._tokens_of, its)) for name, its in held.items()})

    def _for_memory(self, request: Any, lacking: int, holdings: Holdings) -> list[Any]:
        """The shortest requests of those with most memory, if they would still have more."""
        tenant = self.tenant_of(request)
        held, tokens = {name: its[:] for name, its in holdings[0].items()}, holdings[1].copy()
        deserved = (tokens[tenant] + self._tokens_of(request)) / self._weights[tenant]

        def left(name: str) -> float:
            if not (held[name] and self._yields(name, gone[name] + 1, tenant)):
                return -math.inf
            return (tokens[name] - self._tokens_of(held[name][-1])) / self._weights[name]

        victims: list[Any] = []
        gone: Counter[str] = Counter()
        while lacking > 0 and held and left(name := max(held, key=left)) >= deserved:
            victims.append(held[name].pop())
            gone[name] += 1
            tokens[name] -= (freed := self._tokens_of(victims[-1]))
            lacking -= freed
        return victims if lacking <= 0 else []

    def _yields(self, name: str, seats: int, to: str) -> bool:
        """Whether a tenant would stay behind another in the order, with so many seats fewer."""
        return self._standing(name, -seats) > self._standing(to)
