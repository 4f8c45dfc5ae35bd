"""One rank's side of a step: it zeroes blocks, keeps their owners, and confirms the step.

`TableGuard` and `SlotGuard` add the check of what the kernels will read, in its two forms.
"""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from kvseal.core.errors import ConfigError
from kvseal.state import device
from kvseal.state.acks import AckSender, Count
from kvseal.state.device import Event
from kvseal.state.kernels.torch_checks import SOUND, unpack
from kvseal.state.owners import Numbers, Owners
from kvseal.state.plan import NOBODY, BlockChanges, Finding, Lease, StepPlan
from kvseal.state.pools import Pool, spaces_of
from kvseal.state.readback import Readback
from kvseal.state.scrubber import Scrubber

AUDIT_SECONDS = 1.0
CHECKS = Count.CHECKS  # an enum is slow to look in

# An entry that a request would have used, and is not its own: the ticket, pool, column and block.
Stray = tuple[int, int, int, int]
# On a GPU, the call waits for the answer.
Strays = Callable[[], Iterable[Stray]]
# Memory in which the self-test must see data: in one pool's blocks, or else in any.
Part = tuple[Scrubber, int | None]


@dataclass(slots=True)
class _Answer:
    """What a step found. On a GPU, it is known only once the stream has got that far."""

    step: int
    held_data: tuple[tuple[Part, torch.Tensor], ...] = ()
    still_hold_data: tuple[torch.Tensor, ...] = ()
    strays: Strays | None = None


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
        # The self-test must see data in each of these, so that it covers every pool.
        self._parts: dict[str, list[Part]] = {}
        self._witnessed: set[Part] = set()
        for space in spaces_of(self.specs):
            its = [pool for pool in pools if pool.spec.space == space]
            layers = {id(one): one for pool in its for one in pool.layers}
            self.scrubbers[space.name] = whole = Scrubber(list(layers.values()), space.size)
            parts: list[Part] = [(Scrubber(p, space.size), None) for one in its for p in one.parts]
            parts += [(whole, self.specs.index(one.spec)) for one in its if one.overlaid]
            self._parts[space.name] = parts or [(whole, None)] * bool(layers)
            self._owners[space.name] = Owners(space.size)
        self._lent: dict[str, deque[tuple[list[int], Event]]] = {s: deque() for s in self._owners}
        self._acks = acks
        self._clock = clock
        self._next_audit = dict.fromkeys(self.scrubbers, clock())
        self._readback = Readback(self.device, self._post) if self.device.queues else None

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
        if self._readback is None:
            self._post(self._answer)
        else:
            self._readback.add(self._answer.step, self.device.mark(), self._answer)

    def zero_all(self) -> None:
        """Zero every pool, and wait for that: after the warm-up, and when the engine stops."""
        self.device.synchronize()
        for scrubber in self.scrubbers.values():
            scrubber.zero_all()
        self.device.synchronize()

    @property
    def owned_blocks(self) -> int:
        """How many blocks have been given to a boundary, and not scrubbed since."""
        return sum(int((one.by_block != NOBODY).sum()) for one in self._owners.values())

    # For transfers

    def holds(self, pool: int, lease: Lease, blocks: list[int]) -> bool:
        """Whether these blocks have stayed the lease's owner's since its step."""
        return self._owners_in(pool).holds(lease, blocks)

    def lend(self, pool: int, blocks: list[int], until: Event) -> None:
        """Note that another stream is copying these blocks. Their next scrub comes after that."""
        self._still_lent(self.specs[pool].space.name).append((blocks, until))

    def vouches_for(self, step: int) -> bool:
        """Whether no violation can have spoiled what a step computed. It waits for its answer."""
        is_read = self._readback is None or self._readback.wait_for(step)
        return is_read and self._acks.is_sound(step)

    def save_ended(self) -> None:
        self._acks.count(Count.SAVES)

    # For the checks

    def _owners_in(self, pool: int) -> Owners:
        return self._owners[self.specs[pool].space.name]

    def _checked(self, strays: Strays | None) -> None:
        self._answer.strays = strays
        self._acks.count(CHECKS)
        self.skip()

    def _scrub(self, space: str, changes: BlockChanges) -> None:
        scrubber, audited = self.scrubbers[space], list(changes.witness)
        if self._clock() >= self._next_audit[space]:
            audited.append(secrets.choice(changes.scrub))
            self._next_audit[space] = self._clock() + AUDIT_SECONDS
        if lent := self._still_lent(space):
            going = set(changes.scrub)
            for blocks, until in lent:
                if not going.isdisjoint(blocks):
                    self.device.follow(until)
        for memory, pool in self._parts[space] if changes.witness else ():
            if own := [b for b in changes.witness if pool in (None, changes.witness_pools.get(b))]:
                self._answer.held_data += (((memory, pool), memory.holds_data(own)),)
        scrubber.zero(changes.scrub)
        if audited:
            self._answer.still_hold_data += (scrubber.holds_data(audited),)

    def _still_lent(self, space: str) -> deque[tuple[list[int], Event]]:
        lent = self._lent[space]
        while lent and lent[0][1].query():
            lent.popleft()
        return lent

    def _post(self, answer: _Answer) -> None:
        if answer.held_data:
            self._witness(
                part for part, held in answer.held_data if self.device.download(held).any()
            )
        for flags in answer.still_hold_data:
            for failed in self.device.download(flags):
                self._acks.count(Count.FAILED_AUDITS if failed else Count.AUDITS)
        findings = self._findings(answer.strays) if answer.strays else []
        self._acks.post(answer.step, findings)

    def _witness(self, parts: Iterable[Part]) -> None:
        self._witnessed.update(parts)
        if len(self._witnessed) == sum(map(len, self._parts.values())):
            self._witnessed.clear()
            self._acks.count(Count.WITNESSED)

    def _findings(self, strays: Strays) -> list[Finding]:
        """One for each request and pool: the last, since blocks are given up from the front."""
        last = {stray[:2]: stray for stray in strays()}
        return [
            Finding(ticket, pool, column, block, self._owners_in(pool).of(block))
            for ticket, pool, column, block in last.values()
        ]


def strays_in(answers: Numbers, tickets: Sequence[int] | Numbers) -> list[Stray]:
    """A kernel's answers are by table first, and by request last."""
    if answers.max() == SOUND:
        return []
    places = zip(*(answers != SOUND).nonzero(), strict=True)
    return [(int(tickets[at[-1]]), int(at[0]), *unpack(int(answers[at]))) for at in places]
