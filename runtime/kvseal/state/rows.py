"""Which request has each row of a rank's block tables, and what the scheduler says of it."""

from collections.abc import Mapping

import numpy as np

from kvseal.state.owners import Numbers
from kvseal.state.plan import StepPlan

Entry = tuple[int, int, int]  # its row, its column, and the owner that its block must have
# The ticket and the owner of a row that no request has. No block is its own.
NO_REQUEST = -1
# The width that is checked grows by this much, and so does so seldom.
GRAIN = 32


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
            if stop != column + 1 or start < starts[row] or stop > self.width or row in reassigned:
                changed.add(row)
            else:
                appended.append((row, column, owners[row]))
            starts[row], stops[row] = start, stop
        if changed:
            width = (max(stops) // GRAIN + 1) * GRAIN
            if not self.width // 2 < width <= self.width:
                self.width = width


class BatchRows:
    """The rows of all of a rank's tables. A step changes few, and only those are looked at."""

    def __init__(self, tables: int, rows: int) -> None:
        self.tickets, self._owners = np.full((2, rows), NO_REQUEST, dtype=np.int64)
        self.in_use: Numbers = np.empty(0, dtype=np.int64)
        """The rows that have a request."""
        self.by_table = [Rows(self._owners) for _ in range(tables)]
        self._no_spans = (0, 0) * tables
        self._numbers: dict[str, tuple[int, int]] = {}
        self._spans: dict[str, tuple[int, ...]] = {}
        self._placed: dict[str, int] = {}
        # Since the rows were last asked for:
        self._came_or_went: set[str] = set()
        self._grown: dict[str, tuple[int, ...]] = {}

    def follow(self, plan: StepPlan) -> None:
        if plan.left or plan.joined:
            for request_id in (*plan.left, *plan.joined):
                self._came_or_went.add(request_id)
                for known in (self._numbers, self._spans, self._grown):
                    known.pop(request_id, None)
            self._numbers |= plan.joined
        self._spans |= plan.spans
        self._grown |= plan.spans

    def rows(self, placed: Mapping[str, int]) -> list[Rows]:
        """The facts of each table, given each request's row. They are good until the next call."""
        spans = self._reassign(placed) if self._came_or_went or placed != self._placed else {}
        reassigned = set(spans)
        for request_id, span in self._grown.items():
            if request_id in placed:
                spans[placed[request_id]] = span
        self._grown.clear()
        for index, rows in enumerate(self.by_table):
            rows.follow(spans, 2 * index, reassigned)
        return self.by_table

    def _reassign(self, placed: Mapping[str, int]) -> dict[int, tuple[int, ...]]:
        """Returns the spans of each row that has another request now, or none."""
        moved = self._placed.items() ^ placed.items()
        spans: dict[int, tuple[int, ...]] = {}
        for _, row in moved:
            self.tickets[row] = self._owners[row] = NO_REQUEST
            spans[row] = self._no_spans
        for request_id in self._came_or_went.union(dict(moved)):
            if request_id in placed:
                row = placed[request_id]
                numbers = self._numbers.get(request_id, (NO_REQUEST, NO_REQUEST))
                self.tickets[row], self._owners[row] = numbers
                spans[row] = self._spans.get(request_id, self._no_spans)
        self._placed = dict(placed)
        self._came_or_went.clear()
        self.in_use = np.fromiter(placed.values(), np.int64, len(placed))
        height = max(placed.values(), default=-1) + 1
        for rows in self.by_table:
            rows.height = height
        return spans
