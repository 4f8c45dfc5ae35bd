"""One rank's side of a step: it zeroes blocks, keeps their owners, and confirms the step.

`TableGuard` and `SlotGuard` add the check of what the kernels will read, in its two forms.
"""

import contextlib
import functools
import logging
import math
import secrets
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from kvseal.core.errors import ConfigError
from kvseal.state import device
from kvseal.state.acks import AckSender, Count
from kvseal.state.owners import Numbers, Owners
from kvseal.state.plan import BlockChanges, Finding, Lease, StepPlan
from kvseal.state.pools import Pool, spaces_of
from kvseal.state.scrubber import Scrubber

log = logging.getLogger(__name__)

AUDIT_SECONDS = 1.0

# An entry that its request would have used, and that is not its own: its row, column and block.
Stray = tuple[int, int, int]
# On a GPU, the call waits for the answer.
Strays = Callable[[], Iterable[Stray]]


@dataclass(slots=True)
class _Answer:
    """What a step found. On a GPU, it is known only once the stream has got that far."""

    step: int
    held_data: list[torch.Tensor] = field(default_factory=list)
    still_hold_data: list[torch.Tensor] = field(default_factory=list)
    strays: list[tuple[int, Numbers, Strays]] = field(default_factory=list)


class RankGuard:
    """For each step, on the model's thread: `begin`, then a check before any kernel, or `skip`."""

    def __init__(
        self, acks: AckSender, pools: Sequence[Pool], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.answered = True
        self.specs = [pool.spec for pool in pools]
        places = {layer.device for pool in pools for layer in pool.layers} or {torch.device("cpu")}
        if len(places) > 1:
            raise ConfigError("a KV pool on more than one device is refused: it cannot be scrubbed")
        self.device = device.at(places.pop())
        self.scrubbers: dict[str, Scrubber] = {}
        self._owners: dict[str, Owners] = {}
        for space in spaces_of(self.specs):
            layers = {id(one): one for p in pools if p.spec.space == space for one in p.layers}
            self.scrubbers[space.name] = Scrubber(list(layers.values()), space.size)
            self._owners[space.name] = Owners(space.size)
        self._acks = acks
        self._clock = clock
        self._next_audit = dict.fromkeys(self.scrubbers, clock())
        self._last_finding = -math.inf
        # Reading a GPU's answer means waiting for it, which the model's thread must never do.
        self._reader = ThreadPoolExecutor(1, "kvseal-guard") if self.device.queues else None
        self._unread: weakref.WeakValueDictionary[int, Future[None]] = weakref.WeakValueDictionary()

    def begin(self, plan: StepPlan) -> None:
        self._answer, self.answered = _Answer(plan.step), False
        for space, changes in plan.changes.items():
            if changes.scrub:
                self._scrub(space, changes)
            if changes.scrub or changes.grants:
                self._owners[space].follow(changes, plan.step)

    def skip(self) -> None:
        """Confirm the step, which has nothing to check, or no more."""
        self.answered = True
        if self._reader is None:
            return self._post(self._answer)
        posted = self._reader.submit(self._post_once, self.device.mark(), self._answer)
        self._unread[self._answer.step] = posted
        return posted.add_done_callback(_log_failure)

    def zero_all(self) -> None:
        """Zero every pool, and wait for that: after the warm-up, and when the engine stops."""
        self.device.synchronize()
        for scrubber in self.scrubbers.values():
            scrubber.zero_all()
        self.device.synchronize()

    # For transfers

    def holds(self, pool: int, lease: Lease, blocks: list[int]) -> bool:
        """Whether these blocks have stayed the lease's owner's since its step."""
        return self._owners_in(pool).holds(lease, blocks)

    def vouches_for(self, step: int) -> bool:
        """Whether no violation can have spoiled what a step computed. It waits for its answer."""
        if posted := self._unread.get(step):
            posted.result()
        return self._last_finding <= step - self._acks.depth

    def save_ended(self) -> None:
        self._acks.count(Count.SAVES)

    # For the checks

    def _owners_in(self, pool: int) -> Owners:
        return self._owners[self.specs[pool].space.name]

    def _found(self, pool: int, tickets: Numbers, strays: Strays) -> None:
        """Add to the step's answer. `tickets` has one for each row."""
        self._answer.strays.append((pool, tickets, strays))

    def _checked(self) -> None:
        self._acks.count(Count.CHECKS)
        self.skip()

    def _scrub(self, space: str, changes: BlockChanges) -> None:
        scrubber, audited = self.scrubbers[space], list(changes.witness)
        if self._clock() >= self._next_audit[space]:
            audited.append(secrets.choice(changes.scrub))
            self._next_audit[space] = self._clock() + AUDIT_SECONDS
        self._answer.held_data += map(scrubber.holds_data, changes.witness)
        scrubber.zero(changes.scrub)
        self._answer.still_hold_data += map(scrubber.holds_data, audited)

    def _post_once(self, wait: Callable[[], None], answer: _Answer) -> None:
        wait()
        with self._side_stream:
            self._post(answer)

    @functools.cached_property
    def _side_stream(self) -> contextlib.AbstractContextManager[object]:
        return self.device.side_stream()

    def _post(self, answer: _Answer) -> None:
        if any(answer.held_data):
            self._acks.count(Count.WITNESSED)
        for failed in answer.still_hold_data:
            self._acks.count(Count.FAILED_AUDITS if failed else Count.AUDITS)
        findings = self._findings(answer) if answer.strays else []
        if findings:
            self._last_finding = answer.step
        self._acks.post(answer.step, findings)

    def _findings(self, answer: _Answer) -> list[Finding]:
        """One for each request and pool: the last, since blocks are given up from the front."""
        last = {
            (pool, row, int(tickets[row])): (column, block)
            for pool, tickets, strays in answer.strays
            for row, column, block in strays()
        }
        return [
            Finding(ticket, pool, column, block, self._owners_in(pool).of(block))
            for (pool, _, ticket), (column, block) in last.items()
        ]


def _log_failure(answer: Future[None]) -> None:
    """Say why a step was not confirmed. The supervisor only sees that, and stops the engine."""
    if error := answer.exception():
        log.error("a step's check could not be read back", exc_info=error)
