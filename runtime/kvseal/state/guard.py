"""One rank's side of the ledger: zeroes blocks, checks block tables, and answers for each step."""

import contextlib
import functools
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvseal.state.acks import Board, Count
from kvseal.state.owners import Owners
from kvseal.state.plan import NULL_BLOCK, Finding, Lease, StepPlan
from kvseal.state.rows import BatchRows, Numbers, Rows
from kvseal.state.scrubber import Scrubber
from kvseal.state.tables import Check, DeviceCheck, HostCheck, Strays

log = logging.getLogger(__name__)

AUDIT_SECONDS = 1.0


class Table(NamedTuple):
    """A block table of int32, a row for each request, and how long the rank takes each to be."""

    blocks: torch.Tensor
    lengths: NDArray[np.int32]


@dataclass(slots=True)
class _Answer:
    """On a GPU, the flags and the strays are known only once the stream has reached them."""

    step: int
    held_data: list[torch.Tensor] = field(default_factory=list)
    still_hold_data: list[torch.Tensor] = field(default_factory=list)
    strays: list[tuple[int, Numbers, Strays]] = field(default_factory=list)


class RankGuard:
    """For each step, on the model's thread: `begin`, then `check` before any kernel, or `skip`."""

    def __init__(
        self,
        rank: int,
        board: Board,
        scrubber: Scrubber,
        tables: Sequence[Table],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.answered = True
        self._rank = rank
        self._board = board
        self._scrubber = scrubber
        self._clock = clock
        self._owners = Owners(scrubber.blocks)
        self._rows = BatchRows(len(tables), len(tables[0].blocks) if tables else 0)
        self._checks: list[Check] = [
            HostCheck(self._owners) if one.is_cpu else DeviceCheck(self._owners, one.device)
            for one, _ in tables
        ]
        self._next_audit = clock()
        self._last_finding = -math.inf
        # Reading a GPU's answer means waiting for it, which the model's thread must never do.
        on_gpu = scrubber.device.type != "cpu"
        self._reader = ThreadPoolExecutor(1, "kvseal-sentry") if on_gpu else None

    def begin(self, plan: StepPlan) -> None:
        self._answer, self.answered = _Answer(plan.step), False
        if plan.scrub:
            self._scrub(plan)
        if plan.scrub or plan.grants:
            self._changed_hands(self._owners.follow(plan))
        if self._checks:  # a model with no KV pool has no table
            self._rows.follow(plan)

    def check(self, seated: Mapping[str, int], tables: Sequence[Table]) -> None:
        """`seated` gives each request's row."""
        for index, rows in enumerate(self._rows.rows(seated) if self._checks else ()):
            blocks, lengths = tables[index]
            for strays in (self._checks[index].confine(blocks, rows), _cut_short(lengths, rows)):
                if strays:
                    self._answer.strays.append((index, self._rows.tickets.copy(), strays))
        self._board.count(self._rank, Count.CHECKS)
        self.skip()

    def skip(self) -> None:
        """There is no table to check, or no more."""
        self.answered = True
        if self._reader is None:
            return self._post(self._answer)
        done = torch.accelerator.current_stream(self._scrubber.device).record_event()
        posted = self._reader.submit(self._post_once, done, self._answer)
        return posted.add_done_callback(_log_failure)

    # For transfers

    def holds(self, lease: Lease, blocks: list[int]) -> bool:
        return self._owners.holds(lease, blocks)

    def vouches_for(self, step: int) -> bool:
        """Whether no violation can have spoiled what a step computed. It waits for the answer."""
        if self._reader:
            self._reader.submit(int).result()
        return self._last_finding <= step - self._board.shape.steps

    def save_ended(self) -> None:
        self._board.count(self._rank, Count.SAVES)

    def _changed_hands(self, blocks: Mapping[int, int]) -> None:
        for check in self._checks:
            check.changed_hands(blocks)

    def _scrub(self, plan: StepPlan) -> None:
        audited = list(plan.witness)
        if self._clock() >= self._next_audit:
            audited.append(secrets.choice(plan.scrub))
            self._next_audit = self._clock() + AUDIT_SECONDS
        self._answer.held_data += map(self._scrubber.holds_data, plan.witness)
        self._scrubber.zero(plan.scrub)
        self._answer.still_hold_data += map(self._scrubber.holds_data, audited)

    def _post_once(self, done: torch.Event, answer: _Answer) -> None:
        done.synchronize()
        with self._side_stream:
            self._post(answer)

    @functools.cached_property
    def _side_stream(self) -> contextlib.AbstractContextManager[object]:
        """On the model's stream, a read would wait for the whole forward pass."""
        torch.accelerator.set_device_index(self._scrubber.device)
        return torch.Stream(self._scrubber.device)

    def _post(self, answer: _Answer) -> None:
        if any(answer.held_data):
            self._board.count(self._rank, Count.WITNESSED)
        for failed in answer.still_hold_data:
            self._board.count(self._rank, Count.FAILED_AUDITS if failed else Count.AUDITS)
        findings = list(self._findings(answer)) if answer.strays else []
        if findings:
            self._last_finding = answer.step
        self._board.post(self._rank, answer.step, findings)

    def _findings(self, answer: _Answer) -> Iterable[Finding]:
        """A row's last one is enough: an engine gives a request's blocks up from the front."""
        last = {
            (table, row): (int(tickets[row]), table, column, block)
            for table, tickets, strays in answer.strays
            for row, column, block in strays()
        }
        return (Finding(*found, self._owners.of(found[-1])) for found in last.values())


def _cut_short(lengths: NDArray[np.int32], rows: Rows) -> Strays | None:
    """Past what a rank takes for a row's end, its kernels may find an earlier step's ids."""
    if lengths.tobytes() == rows.stops.tobytes():
        return None
    short = (lengths < rows.stops).nonzero()[0].tolist()
    return [(row, int(rows.stops[row]) - 1, NULL_BLOCK) for row in short].copy if short else None


def _log_failure(answer: Future[None]) -> None:
    """The scheduler gets no answer, and stops the engine. This says why."""
    if error := answer.exception():
        log.error("a step's check could not be read back", exc_info=error)
