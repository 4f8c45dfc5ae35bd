"""One rank's steps: its sentry's work before each, and what all the ranks found in it."""

import contextlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kvseal.engines.launch import fatal
from kvseal.state.acks import Board, Shape
from kvseal.state.ledger import Ledger
from kvseal.state.report import Violation
from kvseal.state.rows import Numbers
from kvseal.state.scrubber import Scrubber
from kvseal.state.slots import SlotGuard, Step

# Two batches in flight, a scrub before each one's load, and as many again on a rank that is ahead.
MOST_STEPS = 16


def shared_board(group: Any, rows: int) -> Board:
    # A request has at most one finding for what it reads, and one for what it writes.
    shape = Shape(group.world_size, MOST_STEPS, 2 * rows)
    made = None if group.rank_in_group else Board.create(shape)
    board = Board(group.broadcast_object(made and made.path), shape)
    group.barrier()
    if made:
        Path(made.path).unlink()
    return board


class Steps:
    """The sentry works on the model's stream: after the step before, which may still write a page
    that has since been freed, and ahead of every kernel and load that follows.
    """

    def __init__(
        self, scheduler: Any, ledger: Ledger, scrubber: Scrubber, board: Board, rank: int
    ) -> None:
        self._scheduler = scheduler
        self._ledger = ledger
        self._scrubber = scrubber
        self._board = board
        self._guard = SlotGuard(rank, board, scrubber, scheduler.page_size)
        # The scheduler's own violations in each step, or None for a step with no batch.
        self._in_flight: deque[tuple[int, list[Violation] | None]] = deque()
        self._requests: list[Any] = []
        self._numbers: Numbers = np.empty((2, 0), dtype=np.int64)
        self.zero_pool()  # of what the warm-up wrote

    def check(
        self, batch: Any, lengths: Numbers, new_tokens: Numbers, violations: list[Violation]
    ) -> None:
        if batch.forward_mode.is_extend() or batch.reqs != self._requests:
            tickets = [request.kvseal.ticket for request in batch.reqs]
            rows = [[one.number for one in tickets], [one.owner.number for one in tickets]]
            self._requests, self._numbers = batch.reqs[:], np.array(rows)
        table, (numbers, owners) = batch.req_to_token_pool.req_to_token, self._numbers
        with self._begin(violations):
            self._guard.check_slots(
                Step(
                    numbers,
                    owners,
                    lengths,
                    new_tokens,
                    table,
                    batch.req_pool_indices,
                    batch.out_cache_loc,
                )
            )

    def scrub(self) -> None:
        if self._ledger.has_work:
            with self._begin(None):
                self._guard.skip()
            self._confirm_scrubs()

    def confirm(self) -> tuple[int, list[Violation]]:
        """The oldest batch has been computed. Returns its step, and the violations in it."""
        step, violations = self._in_flight.popleft()
        found = list(violations or ())
        with fatal.recording():
            findings = self._board.collect(step)
        for finding in findings:
            if ticket := self._ledger.ticket_numbered(finding.ticket):
                owner = self._ledger.owner_numbered(finding.owner)
                found.append(Violation("worker", ticket, finding.block, owner))
        self._ledger.confirm_step()
        if violations is not None:
            self._confirm_scrubs()
        return step, found

    def forget_requests(self) -> None:
        self._requests = []

    def zero_pool(self) -> None:
        device = self._scheduler.device_module
        device.synchronize()
        self._scrubber.zero_all()
        device.synchronize()

    def _confirm_scrubs(self) -> None:
        while self._in_flight and self._in_flight[0][1] is None:
            self.confirm()

    @contextlib.contextmanager
    def _begin(self, violations: list[Violation] | None) -> Iterator[None]:
        scheduler, plan = self._scheduler, self._ledger.close_step()
        self._in_flight.append((plan.step, violations))
        scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
        with scheduler.device_module.stream(scheduler.forward_stream):
            self._guard.begin(plan)
            yield
