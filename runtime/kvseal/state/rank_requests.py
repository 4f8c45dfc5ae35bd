"""What a rank has been told of each request: its ticket, its owner, and its spans."""

from kvseal.state.plan import StepPlan

# The ticket and the owner of a request that the rank has not been told of. No block is its own.
NO_REQUEST = -1
UNKNOWN = NO_REQUEST, NO_REQUEST
# The width of a table that is checked grows by this much, and so does so seldom.
GRAIN = 32


class RankRequests:
    def __init__(self, tables: int) -> None:
        self.numbers: dict[str, tuple[int, int]] = {}
        self.spans: dict[str, tuple[int, ...]] = {}
        self.no_spans = (0, 0) * tables
        # Since a check last emptied them:
        self.came_or_went: set[str] = set()
        self.grown: dict[str, tuple[int, ...]] = {}

    def follow(self, plan: StepPlan) -> None:
        if plan.left or plan.joined:
            for request_id in (*plan.left, *plan.joined):
                self.came_or_went.add(request_id)
                for known in (self.numbers, self.spans, self.grown):
                    known.pop(request_id, None)
            self.numbers |= plan.joined
        for request_id, span in plan.spans.items():
            self.spans[request_id] = self.grown[request_id] = span


def width_for(longest: int) -> int:
    """How many columns to check in every row. At least one is past the end of the longest."""
    return (longest // GRAIN + 1) * GRAIN
