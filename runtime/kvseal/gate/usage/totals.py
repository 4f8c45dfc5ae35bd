"""Sums of what each tenant used: exact ones for `top`, and a bounded number for Prometheus."""

import bisect
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvseal.gate.access import Access
from kvseal.gate.tenants import counted

OTHER = "other"
# Pairs of a tenant and a model. Those past these many are added up under the label "other".
MAX_ACCOUNTS = 10_000
MAX_EXPORTED = 100
# This often, one pair that has no series may take those of a pair that is under half as busy.
REVIEW_SECONDS = 60
FIRST_TOKEN_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0)
PREFIX = "kvseal_gate_tenant_"
COUNTERS = {
    "requests": "Requests that have ended, however they did.",
    "throttled": "Requests that got a 429.",
    "prompt_tokens": "Prompt tokens, the cached ones included.",
    "cached_tokens": "Prompt tokens that came from the engine's cache or the store.",
    "completion_tokens": "Generated tokens, those of aborted requests included.",
}


class Account(NamedTuple):
    label: str
    model: str


@dataclass(slots=True)
class Sums:
    requests: int = 0
    throttled: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token_seconds: float = 0
    first_tokens: list[int] = field(default_factory=lambda: [0] * (len(FIRST_TOKEN_BUCKETS) + 1))
    """How many first tokens fell in each bucket, and past the last."""

    def add(self, access: Access) -> None:
        self.requests += 1
        self.throttled += access.status == 429
        self.prompt_tokens += access.prompt_tokens or 0
        self.cached_tokens += access.cached_tokens or 0
        self.completion_tokens += access.completion_tokens or 0
        if (seconds := access.first_token_seconds) is not None:
            self.first_token_seconds += seconds
            self.first_tokens[bisect.bisect_left(FIRST_TOKEN_BUCKETS, seconds)] += 1


class Totals(Collector):
    def __init__(self, model: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.all = Sums()
        self._model, self._clock = model, clock
        self._in_flight: Counter[str] = Counter()
        self._exact: dict[Account, Sums] = {}
        # Each counts from when it was given its series, so that no token is exported twice.
        self._exported: dict[Account, Sums] = {}
        # Requests and tokens since the last review.
        self._recent: Counter[Account] = Counter()
        self._reviewed = clock()

    def in_flight(self, label: str) -> contextlib.AbstractContextManager[None]:
        return counted(self._in_flight, label)

    def add(self, access: Access) -> None:
        if not (access.tenant_label and access.model):
            return
        account = _within(self._exact, Account(access.tenant_label, access.model), MAX_ACCOUNTS)
        self._recent[account] += 1 + (access.prompt_tokens or 0) + (access.completion_tokens or 0)
        if self._clock() >= self._reviewed + REVIEW_SECONDS:
            self._review()
        exported = self._exported[_within(self._exported, account, MAX_EXPORTED)]
        for sums in (self.all, self._exact[account], exported):
            sums.add(access)

    def report(self) -> dict[str, object]:
        """All that is known, for the admin port."""
        accounts = [
            {
                "tenantLabel": account.label,
                "model": account.model,
                "requests": sums.requests,
                "throttled": sums.throttled,
                "promptTokens": sums.prompt_tokens,
                "cachedTokens": sums.cached_tokens,
                "completionTokens": sums.completion_tokens,
                "firstTokens": sum(sums.first_tokens),
                "firstTokenSeconds": sums.first_token_seconds,
            }
            for account, sums in self._exact.items()
        ]
        return {"accounts": accounts, "inFlight": self._in_flight}

    def collect(self) -> Iterator[Metric]:
        yield self._in_flight_gauge()
        labels = ["tenant", "model"]
        for name, summary in COUNTERS.items():
            counter = CounterMetricFamily(PREFIX + name, summary, labels=labels)
            for account, sums in self._exported.items():
                counter.add_metric(account, getattr(sums, name))
            yield counter
        summary = "From a request's arrival at the gate to its first token in the engine."
        histogram = HistogramMetricFamily(f"{PREFIX}first_token_seconds", summary, labels=labels)
        bounds = [*map(str, FIRST_TOKEN_BUCKETS), "+Inf"]
        for account, sums in self._exported.items():
            buckets = list(zip(bounds, itertools.accumulate(sums.first_tokens), strict=True))
            histogram.add_metric(account, buckets, sums.first_token_seconds)
        yield histogram

    def _in_flight_gauge(self) -> Metric:
        counts = Counter(dict.fromkeys((account.label for account in self._exported), 0))
        for label, count in self._in_flight.items():
            if label in counts:
                counts[label] += count
            else:  # none of its requests may have ended yet
                account = _within(self._exported, Account(label, self._model), MAX_EXPORTED)
                counts[account.label] += count
        name = f"{PREFIX}requests_in_flight"
        gauge = GaugeMetricFamily(name, "Requests in flight.", labels=["tenant"])
        for label, count in counts.items():
            gauge.add_metric([label], count)
        return gauge

    def _review(self) -> None:
        """Give the busiest pair among the others the series of the quietest, if it is far busier.

        Only one changes at a time, since Prometheus pays for each series that it has ever seen.
        """
        recent, self._recent, self._reviewed = self._recent, Counter(), self._clock()
        others = [one for one in recent if one.label != OTHER and one not in self._exported]
        named = [one for one in self._exported if one.label != OTHER]
        if others and len(self._exported) >= MAX_EXPORTED:
            busiest = max(others, key=recent.__getitem__)
            quietest = min(named, key=recent.__getitem__)
            if recent[busiest] > 2 * recent[quietest]:
                del self._exported[quietest]
                self._exported[busiest] = Sums()


def _within(table: dict[Account, Sums], account: Account, most: int) -> Account:
    """The account that stands for this one in the table, which is opened if it is new."""
    if account not in table and len(table) >= most:
        account = Account(OTHER, account.model)
    if account not in table:
        table[account] = Sums()
    return account
