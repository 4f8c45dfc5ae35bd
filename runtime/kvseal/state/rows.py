"""Which request has each row of block tables on the host, and what the scheduler says of it."""

from collections.abc import Mapping

import numpy as np

from kvseal.state.owners import Numbers
from kvseal.state.rank_requests import GRAIN, NO_REQUEST, UNKNOWN, RankRequests, width_for

Entry = tuple[int, int, int]  # its row, its column, and the owner that its block must have


class Rows:
    """What holds for each row of one table. No request uses anything outside height and width."""

    def __init__(self, owners: Numbers) -> None:
        self.owners = owners
        self.starts, self.stops = np.zeros((2, len(owners)), dtype=np.int32)
        self.height, self.width = 0, GRAIN
        self.appended: list[Entry] = []
        """The new end of each row that this step made one block longer."""
        self.changed: set[int] = set()
        """The rows that it changed in any other way."""
        # A step's few rows are quicker one by one, through a memoryview, than through NumPy.
        self._views = owners.data, self.starts.data, self.stops.data

    def follow(self, spans: Mapping[int, tuple[int, ...]], at: int, reassigned: set[int]) -> None:
        """`spans` are by row, and this table's start is `at` that place in each."""
        owners, starts, stops = self._views
        self.appended, self.changed = appended, changed = [], set()
        for row, span in spans.items():
            start, stop, column = span[at], span[at + 1], stops[row]
            if stop != column + 1 or start < starts[row] or stop >= self.width or row in reassigned:
                changed.add(row)
            else:
                appended.append((row, column, owners[row]))
            starts[row], stops[row] = start, stop
        if changed:
            width = width_for(max(stops))
            if not self.width // 2 < width <= self.width:
                self.width = width


class BatchRows:
    """The rows of all of a rank's tables. A step changes few, and only those are looked at."""

    def __init__(self, requests: RankRequests, tables: int, rows: int) -> None:
        self.tickets, self._owners = np.full((2, rows), NO_REQUEST, dtype=np.int64)
        self._by_table = [Rows(self._owners) for _ in range(tables)]
        self._requests = requests
        self._placed: dict[str, int] = {}

    def rows(self, placed: Mapping[str, int]) -> list[Rows]:
        """The facts of each table, given each request's row. They are good until the next call."""
        requests = self._requests
        spans = self._reassign(placed) if requests.came_or_went or placed != self._placed else {}
        reassigned = set(spans)
        for request_id, span in requests.grown.items():
            if request_id in placed:
                spans[placed[request_id]] = span
        requests.grown.clear()
        for index, rows in enumerate(self._by_table):
            rows.follow(spans, 2 * index, reassigned)
        return self._by_table

    def _reassign(self, placed: Mapping[str, int]) -> dict[int, tuple[int, ...]]:
        """Returns the spans of each row that has another request now, or none."""
        requests, moved = self._requests, self._placed.items() ^ placed.items()
        spans: dict[int, tuple[int, ...]] = {}
        for _, row in moved:
            self.tickets[row] = self._owners[row] = NO_REQUEST
            spans[row] = requests.no_spans
        for request_id in requests.came_or_went.union(dict(moved)):
            if request_id in placed:
                row = placed[request_id]
                self.tickets[row], self._owners[row] = requests.numbers.get(request_id, UNKNOWN)
                spans[row] = requests.spans.get(request_id, requests.no_spans)
        self._placed = dict(placed)
        requests.came_or_went.clear()
        height = max(placed.values(), default=-1) + 1
        for rows in self._by_table:
            rows.height = height
        return spans
