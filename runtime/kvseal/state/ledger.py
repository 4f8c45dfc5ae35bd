"""Whose each block is, and when it must be zeroed. No tensor is in sight.

A block is clean, pinned (a request or a transfer holds it), owned (cached for its owner) or dirty.
It leaves its owner in one order: last reference gone, out of the prefix index, zeroed, clean.

Each rank carries out a step's orders before it computes the step, and takes steps in order. So a
block may go to its next owner in the very step that zeroes it, and the pool loses no capacity.
"""

import itertools
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from kvseal.core.salt import Salt
from kvseal.state.plan import NOBODY, NULL_BLOCK, Lease, StepPlan
from kvseal.state.snapshot import ORDERED, RESERVED_LABEL, Cause, PolicySnapshot

# How the engine holds a block. An unclaimed one is taken, and no request has been given it yet.
LOOSE, UNCLAIMED, PINNED = range(3)
# How many tenants' purged blocks are counted apart. The one purged longest ago makes room.
MAX_PURGED_TENANTS = 1000


@dataclass(eq=False, slots=True)
class Owner:
    """A boundary during one epoch. Its number is never used again."""

    number: int
    salt: Salt
    identity: bytes = field(repr=False)
    bar: Cause | None = None
    blocks: set[int] = field(default_factory=set)
    zeroing: int = 0
    tickets: int = 0
    saving: int = 0

    @property
    def held(self) -> int:
        return len(self.blocks) + self.saving


@dataclass(eq=False, slots=True)
class Ticket:
    """A request, as the ledger knows it."""

    number: int
    request_id: str
    owner: Owner
    written: list[int] = field(default_factory=list)
    reported: bool = False
    preempted_in: int = 0


@dataclass
class Tally:
    """What has happened since it was last taken."""

    scrubbed: Counter[Cause] = field(default_factory=Counter)
    lags: list[float] = field(default_factory=list)
    granted: int = 0
    recycled: int = 0


@dataclass(slots=True)
class _Batch:
    """One step's scrubs, and the tickets that no later step can name."""

    since: float | None = None
    blocks: dict[int, None] = field(default_factory=dict)
    counts: list[tuple[Owner | None, Cause, int]] = field(default_factory=list)
    dismissed: list[int] = field(default_factory=list)


class Ledger:
    """`unindex` takes blocks out of the engine's prefix index, so that nothing can hit them."""

    def __init__(
        self,
        size: int,
        snapshot: PolicySnapshot,
        unindex: Callable[[Collection[int]], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.snapshot = snapshot
        self.step = 1
        self.blocks_purged = 0
        self.blocks_purged_by_tenant: OrderedDict[str, int] = OrderedDict()
        self.reserved_crowded_out = 0
        self._unindex = unindex
        self._clock = clock
        self._numbers = itertools.count(NOBODY + 1)
        self._owners: dict[tuple[Salt, bytes], Owner] = {}
        self._tickets: dict[int, Ticket] = {}
        self._barred: set[Owner] = set()
        self._tally = Tally()

        self._owner: list[Owner | None] = [None] * size
        self._author: list[Ticket | None] = [None] * size  # until another request shares it
        self._last_boundary: list[str | None] = [None] * size
        self._hold = bytearray([LOOSE]) * size
        self._doomed: dict[int, Cause] = {}  # pinned, and dirty once released
        self._cached: OrderedDict[int, float] = OrderedDict()  # the longest unused first

        self._plan = StepPlan(self.step)
        self._dirty = _Batch()
        self._in_flight: deque[_Batch] = deque()

    # Requests

    def admit(self, request_id: str, salt: Salt, identity: bytes) -> Ticket:
        if (owner := self._owners.get((salt, identity))) is None:
            owner = self._owners[salt, identity] = Owner(next(self._numbers), salt, identity)
            # Nothing was ever kept for it, so the switch has nothing to take away.
            self._judge(owner, disabled=Cause.RELEASED)
        owner.tickets += 1
        ticket = Ticket(next(self._numbers), request_id, owner)
        self._tickets[ticket.number] = ticket
        self._plan.joined[request_id] = ticket.number, owner.number
        return ticket

    def abandon(self, ticket: Ticket, cause: Cause) -> None:
        """Condemn what a request wrote and nobody shared."""
        self.condemn([block for block in ticket.written if self._author[block] is ticket], cause)
        ticket.written.clear()

    def dismiss(self, ticket: Ticket) -> None:
        ticket.written.clear()
        ticket.owner.tickets -= 1
        self._forget_if_done(ticket.owner)
        self._dirty.dismissed.append(ticket.number)
        self._plan.spans.pop(ticket.request_id, None)
        if self._plan.joined.pop(ticket.request_id, None) is None:
            self._plan.left.append(ticket.request_id)

    def begin_save(self, owner: Owner) -> None:
        owner.saving += 1

    def end_save(self, owner: Owner) -> None:
        owner.saving -= 1
        self._forget_if_done(owner)

    def lease(self, ticket: Ticket) -> Lease:
        return Lease(ticket.owner.number, self.step)

    # What the engine does with its pool

    def allocate(self, blocks: Iterable[int]) -> None:
        """It took these for new content. Whatever they held goes, even if they were in use."""
        evicted, hold, owners = [], self._hold, self._owner
        for block in blocks:
            hold[block] = UNCLAIMED
            if owners[block] is None:
                continue
            self._cached.pop(block, None)
            if block in self._doomed:
                self._make_dirty([block], self._doomed.pop(block))
            else:
                evicted.append(block)
        if evicted:
            self._make_dirty(evicted, Cause.EVICTED)

    def share(self, blocks: Iterable[int]) -> None:
        """It found these in its prefix index."""
        for block in blocks:
            self._cached.pop(block, None)
            self._author[block] = None
            self._hold[block] = self._hold[block] or PINNED

    def release(self, blocks: Mapping[int, bool]) -> list[int]:
        """Their last references are gone, and each is in the prefix index or not.

        Returns the ones that do not stay cached.
        """
        now, unkept = self._clock(), []
        dirty: dict[Cause, list[int]] = {}
        deferred = self.snapshot.policy.scrub == "Deferred"
        for block, indexed in blocks.items():
            self._hold[block] = LOOSE
            if owner := self._owner[block]:
                doom = self._doomed.pop(block, None)
                if indexed and not (owner.bar or doom) and (deferred or _is_reserved(owner)):
                    self._cached[block] = now
                    continue
                dirty.setdefault(owner.bar or doom or Cause.RELEASED, []).append(block)
            unkept.append(block)
        for cause, going in dirty.items():
            self._make_dirty(going, cause)
        return unkept

    def claim(self, ticket: Ticket, blocks: Iterable[int]) -> list[int]:
        """A request is about to use these. Returns the ones that are not its boundary's."""
        return self.claim_each([(ticket, blocks)]).get(ticket, [])

    def claim_each(self, claims: Iterable[tuple[Ticket, Iterable[int]]]) -> dict[Ticket, list[int]]:
        """A whole step's claims in one call. Only those that are refused are in the answer."""
        hold, owners, authors, last = self._hold, self._owner, self._author, self._last_boundary
        grants, granted, recycled = self._plan.grants, 0, 0
        foreign: dict[Ticket, list[int]] = {}
        for ticket, blocks in claims:
            owner = ticket.owner
            boundary = owner.salt.boundary_digest
            for block in blocks:
                if owners[block] is owner or block == NULL_BLOCK:
                    continue
                if hold[block] != UNCLAIMED:
                    foreign.setdefault(ticket, []).append(block)
                    continue
                hold[block], owners[block], authors[block] = PINNED, owner, ticket
                owner.blocks.add(block)
                ticket.written.append(block)
                grants[block] = owner.number
                granted += 1
                if last[block] != boundary:
                    recycled += last[block] is not None
                    last[block] = boundary
        self._tally.granted += granted
        self._tally.recycled += recycled
        return foreign

    def span_each(self, spans: Mapping[str, tuple[int, ...]]) -> None:
        """By request id. The ranks check their tables by these, and not by lengths of their own."""
        self._plan.spans.update(spans)

    def ticket_numbered(self, number: int) -> Ticket | None:
        """It is known for as long as a step in flight can name it."""
        return self._tickets.get(number)

    def author_of(self, block: int) -> Ticket | None:
        return self._author[block]

    def owner_of(self, block: int) -> Owner | None:
        return self._owner[block]

    def owner_numbered(self, number: int) -> Owner | None:
        return next((owner for owner in self._owners.values() if owner.number == number), None)

    # Taking blocks away

    def condemn(self, blocks: Iterable[int], cause: Cause) -> None:
        """Nothing hits them from now on. Each is zeroed as soon as nothing holds it."""
        owned = [block for block in dict.fromkeys(blocks) if self._owner[block] is not None]
        if owned:
            self._unindex(owned)
        idle = []
        for block in owned:
            if self._cached.pop(block, None) is None:
                self._doomed.setdefault(block, cause)
            else:
                idle.append(block)
        if idle:
            self._make_dirty(idle, cause)

    def wipe_null_block(self) -> None:
        """A rank points a foreign entry at it, so after a violation it may hold a request's KV."""
        self._make_dirty([NULL_BLOCK], Cause.VIOLATION)

    def follow(self, snapshot: PolicySnapshot) -> None:
        if snapshot.same_as(self.snapshot):
            return
        self.snapshot = snapshot
        for owner in list(self._owners.values()):
            never_kept = owner.bar is Cause.RELEASED
            self._judge(owner, disabled=Cause.RELEASED if never_kept else Cause.DISABLED)
        if snapshot.policy.scrub == "Immediate":
            self._condemn_cached(list(self._cached), Cause.RELEASED)

    def expire(self) -> None:
        oldest = self._clock() - self.snapshot.policy.ttl
        due = itertools.takewhile(lambda item: item[1] <= oldest, self._cached.items())
        self._condemn_cached([block for block, _ in due], Cause.EXPIRED)

    def purge_reserved(self) -> None:
        owners = filter(_is_reserved, self._owners.values())
        self.condemn([block for owner in owners for block in owner.blocks], Cause.SELF_TEST)

    # Steps

    @property
    def has_work(self) -> bool:
        """Whether the engine must take a step, even with no request."""
        return bool(self._dirty.blocks)

    def close_step(self) -> StepPlan:
        plan = self._plan
        plan.scrub.extend(self._dirty.blocks)
        self._in_flight.append(self._dirty)
        self.step += 1
        self._plan, self._dirty = StepPlan(self.step), _Batch()
        return plan

    def confirm_step(self) -> None:
        """Every rank has carried out the oldest orders. Only now are those blocks clean."""
        batch = self._in_flight.popleft()
        for number in batch.dismissed:
            del self._tickets[number]
        if batch.since is None:
            return
        self._tally.lags.append(self._clock() - batch.since)
        for owner, cause, count in batch.counts:
            self._tally.scrubbed[cause] += count
            if cause in ORDERED:
                self._count_purged(owner, cause, count)
            if owner:
                owner.zeroing -= count
                self._forget_if_done(owner)

    # Reports

    @property
    def has_reserved(self) -> bool:
        return any(map(_is_reserved, self._owners.values()))

    def states(self) -> dict[str, int]:
        ordered = set(self._dirty.blocks).union(*(batch.blocks for batch in self._in_flight))
        dirty = sum(
            self._hold[block] == LOOSE and block not in self._cached
            for block in ordered - {NULL_BLOCK}
        )
        pinned, owned = len(self._hold) - self._hold.count(LOOSE), len(self._cached)
        clean = len(self._owner) - 1 - pinned - owned - dirty
        return {"clean": clean, "owned": owned, "pinned": pinned, "dirty": dirty}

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
                held[owner.salt.tenant_label] += owner.held
        return dict(held)

    def take_tally(self) -> Tally:
        tally, self._tally = self._tally, Tally()
        return tally

    def _make_dirty(self, blocks: list[int], cause: Cause) -> None:
        dirty, grants = self._dirty.blocks, self._plan.grants
        if self._dirty.since is None:
            self._dirty.since = self._clock()
        owners, authors = self._owner, self._author
        for owner, run in itertools.groupby(blocks, owners.__getitem__):
            theirs, written = list(run), []
            for block in theirs:
                owners[block] = authors[block] = None
                if block in grants:
                    del grants[block]
                # One that is dirty already was granted and lost within a step, and never written.
                if block not in dirty:
                    dirty[block] = None
                    written.append(block)
            if written:
                self._dirty.counts.append((owner, cause, len(written)))
            if owner:
                owner.blocks.difference_update(theirs)
                owner.zeroing += len(written)
                if _is_reserved(owner):
                    self._plan.witness.extend(written)
                    if cause in (Cause.EVICTED, Cause.PREEMPTED):
                        self.reserved_crowded_out += len(written)
                self._forget_if_done(owner)

    def _count_purged(self, owner: Owner | None, cause: Cause, count: int) -> None:
        self.blocks_purged += count
        if owner and cause is not Cause.REVOKED:
            counts, label = self.blocks_purged_by_tenant, owner.salt.tenant_label
            counts[label] = counts.pop(label, 0) + count
            if len(counts) > MAX_PURGED_TENANTS:
                counts.popitem(last=False)

    def _judge(self, owner: Owner, *, disabled: Cause) -> None:
        bar = self.snapshot.bar(owner.salt, owner.identity)
        owner.bar = disabled if bar is Cause.DISABLED else bar
        if owner.bar:
            self._barred.add(owner)
            self.condemn(list(owner.blocks), owner.bar)
        else:
            self._barred.discard(owner)

    def _condemn_cached(self, blocks: list[int], cause: Cause) -> None:
        self.condemn([block for block in blocks if not _is_reserved(self._owner[block])], cause)

    def _forget_if_done(self, owner: Owner) -> None:
        if not (owner.tickets or owner.blocks or owner.zeroing or owner.saving):
            del self._owners[owner.salt, owner.identity]
            self._barred.discard(owner)


def _is_reserved(owner: Owner | None) -> bool:
    return owner is not None and owner.salt.tenant_label == RESERVED_LABEL
