"""The boundaries and requests that hold an engine's state, and how long the policy lets them.

Each id space has a `BlockLedger` of its own. What is decided here holds in all of them.
"""

import functools
import itertools
import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from kvseal.state.blocks import BlockLedger, Scrub
from kvseal.state.plan import NOBODY, Lease, StepPlan
from kvseal.state.pools import IdSpace
from kvseal.state.salts import Holder
from kvseal.state.snapshot import NOTHING_ALLOWED, ORDERED, Cause, PolicySnapshot
from kvseal.state.tickets import Owner, Ticket

# How many tenants' purged blocks are counted apart. The one purged longest ago makes room.
MAX_PURGED_TENANTS = 1000


@dataclass
class Tally:
    """What has happened since it was last taken."""

    scrubbed: Counter[Cause] = field(default_factory=Counter)
    lags: list[float] = field(default_factory=list)
    granted: int = 0
    recycled: int = 0


class Ledger:
    """Owners, tickets and steps. Nothing may be kept until it has followed a policy."""

    def __init__(
        self,
        spaces: Iterable[IdSpace],
        unindex: Callable[[str, Collection[int]], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.spaces = {
            space.name: BlockLedger(space, functools.partial(unindex, space.name), clock)
            for space in spaces
        }
        self.snapshot = NOTHING_ALLOWED
        self.step = 1
        self.blocks_purged = 0
        self.blocks_purged_by_tenant: OrderedDict[str, int] = OrderedDict()
        self._clock = clock
        self._numbers = itertools.count(NOBODY + 1)
        self._owners: dict[Holder, Owner] = {}
        self._tickets: dict[int, Ticket] = {}
        self._barred: set[Owner] = set()
        self._tally = Tally()
        self.plan = StepPlan(self.step)
        """The next step's, to which a scheduler may add spans."""
        # The tickets that ended before each step in flight, and last those that have since.
        self._dismissed: deque[list[int]] = deque([[]])

    # Requests

    def admit(self, request_id: str, holder: Holder) -> Ticket:
        if (owner := self._owners.get(holder)) is None:
            owner = self._owners[holder] = Owner(next(self._numbers), holder)
            # Nothing was ever kept for it, so the switch has nothing to take away.
            self._judge(owner, disabled=Cause.RELEASED)
        owner.tickets += 1
        ticket = Ticket(next(self._numbers), request_id, owner)
        self._tickets[ticket.number] = ticket
        self.plan.joined[request_id] = ticket.number, owner.number
        return ticket

    def abandon(self, ticket: Ticket, cause: Cause) -> None:
        """Condemn what a request wrote and nobody shared."""
        for name, written in ticket.written.items():
            space = self.spaces[name]
            space.condemn([block for block in written if space.author_of(block) is ticket], cause)
        ticket.written.clear()

    def dismiss(self, ticket: Ticket) -> None:
        ticket.written.clear()
        ticket.ended, ticket.request = True, None
        ticket.owner.tickets -= 1
        self._forget_if_done(ticket.owner)
        self._dismissed[-1].append(ticket.number)
        self.plan.spans.pop(ticket.request_id, None)
        if self.plan.joined.pop(ticket.request_id, None) is None:
            self.plan.left.append(ticket.request_id)

    def lease(self, ticket: Ticket) -> Lease:
        return Lease(ticket.owner.number, self.step)

    def begin_save(self, owner: Owner) -> None:
        owner.saving += 1

    def end_save(self, owner: Owner) -> None:
        owner.saving -= 1
        self._forget_if_done(owner)

    def ticket_numbered(self, number: int) -> Ticket | None:
        """A ticket, for as long as a step in flight can name it."""
        return self._tickets.get(number)

    def tickets_of(self, owner: Owner) -> list[Ticket]:
        return [one for one in self._tickets.values() if one.owner is owner and not one.ended]

    def owner_numbered(self, number: int) -> Owner | None:
        return next((owner for owner in self._owners.values() if owner.number == number), None)

    # Lifetimes

    def follow(self, snapshot: PolicySnapshot) -> None:
        if snapshot.same_as(self.snapshot):
            return
        self.snapshot = snapshot
        for owner in list(self._owners.values()):
            never_kept = owner.bar is Cause.RELEASED
            self._judge(owner, disabled=Cause.RELEASED if never_kept else Cause.DISABLED)
        for space in self.spaces.values():
            space.defers = snapshot.policy.scrub == "Deferred"
            if not space.defers:
                space.condemn_unused(math.inf, Cause.RELEASED)

    def expire(self) -> None:
        for space in self.spaces.values():
            space.condemn_unused(self._clock() - self.snapshot.policy.ttl, Cause.EXPIRED)

    def purge_reserved(self) -> None:
        for owner in [owner for owner in self._owners.values() if owner.is_reserved]:
            self._condemn_all(owner, Cause.SELF_TEST)

    # Steps

    @property
    def has_work(self) -> bool:
        """Whether the engine must take a step, even with no request."""
        return any(space.has_work for space in self.spaces.values())

    def close_step(self) -> StepPlan:
        plan = self.plan
        for name, space in self.spaces.items():
            plan.changes[name] = space.close_step()
        self._dismissed.append([])
        self.step += 1
        self.plan = StepPlan(self.step, {}, [], {}, {})
        return plan

    def confirm_step(self) -> None:
        """Note that every rank has carried out the oldest plan."""
        for number in self._dismissed.popleft():
            del self._tickets[number]
        for space in self.spaces.values():
            if scrub := space.confirm_step():
                self._count(scrub)

    # Reports

    @property
    def has_reserved(self) -> bool:
        return any(owner.is_reserved for owner in self._owners.values())

    def states(self) -> dict[str, int]:
        states = Counter(dict.fromkeys(("clean", "owned", "pinned", "dirty"), 0))
        for space in self.spaces.values():
            states.update(space.states())
        return dict(states)

    def stale(self) -> tuple[int, int]:
        """Of what was ordered to go: blocks that await zeroing, and blocks and saves still held."""
        owners = [owner for owner in self._barred if owner.bar in ORDERED]
        return sum(owner.zeroing for owner in owners), sum(owner.held for owner in owners)

    def stale_held_by_tenant(self) -> dict[str, int]:
        """The blocks and saves still held, by tenant label, so a purge can wait for its own alone.

        What a revoked key made is left out: its label is not the one that its tenant has now.
        """
        held: Counter[str] = Counter()
        for owner in self._barred:
            if owner.bar in ORDERED and owner.bar is not Cause.REVOKED and owner.held:
                held[owner.holder.tenant] += owner.held
        return dict(held)

    def take_tally(self) -> Tally:
        tally, self._tally = self._tally, Tally()
        for space in self.spaces.values():
            tally.granted += space.granted
            tally.recycled += space.recycled
            space.granted = space.recycled = 0
        return tally

    def _count(self, scrub: Scrub) -> None:
        self._tally.lags.append(self._clock() - scrub.since)
        for owner, cause, count in scrub.counts:
            self._tally.scrubbed[cause] += count
            if count and cause in ORDERED:
                self._count_purged(owner, cause, count)
            if owner:
                owner.zeroing -= count
                self._forget_if_done(owner)

    def _count_purged(self, owner: Owner | None, cause: Cause, count: int) -> None:
        self.blocks_purged += count
        if owner and cause is not Cause.REVOKED:
            counts, label = self.blocks_purged_by_tenant, owner.holder.tenant
            counts[label] = counts.pop(label, 0) + count
            if len(counts) > MAX_PURGED_TENANTS:
                counts.popitem(last=False)

    def _judge(self, owner: Owner, *, disabled: Cause) -> None:
        bar = self.snapshot.bar(owner.holder)
        owner.bar = disabled if bar is Cause.DISABLED else bar
        if owner.bar:
            self._barred.add(owner)
            self._condemn_all(owner, owner.bar)
        else:
            self._barred.discard(owner)

    def _condemn_all(self, owner: Owner, cause: Cause) -> None:
        for name, space in self.spaces.items():
            space.condemn(list(owner.blocks[name]), cause)

    def _forget_if_done(self, owner: Owner) -> None:
        is_done = not (owner.tickets or owner.zeroing or owner.held)
        if is_done and self._owners.get(owner.holder) is owner:
            del self._owners[owner.holder]
            self._barred.discard(owner)
