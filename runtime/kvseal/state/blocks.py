"""Whose each block of one id space is, and which must be zeroed. No tensor is in sight.

A block is clean, pinned (a request or a transfer holds it), owned (cached for its owner) or dirty.
It leaves its owner in one order: last reference gone, out of the prefix index, zeroed, clean.

Each rank carries out a step's plan before it computes the step, and takes steps in order. So a
block may go to its next owner in the very step that zeroes it, and the pool loses no capacity.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from kvseal.state.plan import BlockChanges
from kvseal.state.pools import NULL_BLOCK, IdSpace
from kvseal.state.snapshot import Cause
from kvseal.state.tickets import Owner, Ticket

# How the engine holds a block. An unclaimed one is taken, and no request has been given it yet.
LOOSE, UNCLAIMED, PINNED = range(3)


@dataclass(slots=True)
class Scrub:
    """The blocks that one step zeroes, with when the first became dirty, and whose they were."""

    since: float
    blocks: dict[int, None] = field(default_factory=dict)
    counts: list[tuple[Owner | None, Cause, int]] = field(default_factory=list)


class BlockLedger:
    """The ledger's part for one id space.

    `unindex` takes blocks out of the engine's prefix index, so that nothing can hit them.
    """

    def __init__(
        self, space: IdSpace, unindex: Callable[[Collection[int]], None], clock: Callable[[], float]
    ) -> None:
        self.name, size = space.name, space.size
        self.defers = True
        """Whether a block stays cached after its last reference has gone."""
        self.granted = self.recycled = self.reserved_crowded_out = 0
        self._unindex = unindex
        self._clock = clock
        self._owner: list[Owner | None] = [None] * size
        self._author: list[Ticket | None] = [None] * size  # until another request shares it
        self._last_boundary: list[str | None] = [None] * size
        self._hold = bytearray([LOOSE]) * size
        self._doomed: dict[int, Cause] = {}  # pinned, and dirty once released
        self._cached: OrderedDict[int, float] = OrderedDict()  # the longest unused first
        self._loaded: set[int] = set()  # they hold data, whether or not a request has claimed them
        self._pools: dict[int, int] = {}  # of the self-test's blocks
        self._changes = BlockChanges()
        self._dirty: Scrub | None = None
        self._in_flight: deque[Scrub | None] = deque()

    # What the engine does with its pool

    def allocate(self, blocks: Iterable[int]) -> None:
        """The engine took these for new content. Whatever they held goes, even if it was in use."""
        evicted, hold, owners = [], self._hold, self._owner
        for block in blocks:
            hold[block] = UNCLAIMED
            if owners[block] is None and block not in self._loaded:
                continue
            self._cached.pop(block, None)
            if block in self._doomed:
                self._make_dirty([block], self._doomed.pop(block))
            else:
                evicted.append(block)
        if evicted:
            self._make_dirty(evicted, Cause.EVICTED)

    def load_into(self, blocks: list[int]) -> None:
        """The engine is about to write these, and no request has claimed them yet."""
        self.allocate(blocks)
        self._loaded.update(blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """The engine found these in its prefix index."""
        for block in blocks:
            self._cached.pop(block, None)
            self._author[block] = None
            self._hold[block] = self._hold[block] or PINNED

    def release(self, blocks: Mapping[int, bool]) -> list[int]:
        """The last references to these are gone, and each is in the prefix index or not.

        Returns the ones that do not stay cached.
        """
        now, unkept = self._clock(), []
        dirty: dict[Cause, list[int]] = {}
        for block, indexed in blocks.items():
            self._hold[block] = LOOSE
            if owner := self._owner[block]:
                doom = self._doomed.pop(block, None)
                if indexed and not (owner.bar or doom) and (self.defers or owner.is_reserved):
                    self._cached[block] = now
                    continue
                dirty.setdefault(owner.bar or doom or Cause.RELEASED, []).append(block)
            elif block in self._loaded:
                dirty.setdefault(Cause.RELEASED, []).append(block)
            unkept.append(block)
        for cause, going in dirty.items():
            self._make_dirty(going, cause)
        return unkept

    def claim(self, claims: Iterable[tuple[Ticket, Iterable[int]]]) -> dict[Ticket, list[int]]:
        """Grant each request the blocks that it is about to use. Returns those that are foreign."""
        hold, owners, authors, last = self._hold, self._owner, self._author, self._last_boundary
        name, grants, granted, recycled = self.name, self._changes.grants, 0, 0
        foreign: dict[Ticket, list[int]] = {}
        for ticket, blocks in claims:
            owner = ticket.owner
            boundary = owner.boundary
            for block in blocks:
                if owners[block] is owner or block == NULL_BLOCK:
                    continue
                if hold[block] != UNCLAIMED:
                    foreign.setdefault(ticket, []).append(block)
                    continue
                hold[block], owners[block], authors[block] = PINNED, owner, ticket
                owner.blocks[name].add(block)
                ticket.written[name].append(block)
                grants[block] = owner.number
                granted += 1
                if last[block] != boundary:
                    recycled += last[block] is not None
                    last[block] = boundary
        self.granted += granted
        self.recycled += recycled
        return foreign

    def note_pool(self, blocks: Iterable[int], pool: int) -> None:
        """Note which of several `overlaid` pools these blocks of the self-test's are in."""
        self._pools |= dict.fromkeys(blocks, pool)

    def author_of(self, block: int) -> Ticket | None:
        return self._author[block]

    def owner_of(self, block: int) -> Owner | None:
        return self._owner[block]

    # Taking blocks away

    def condemn(self, blocks: Iterable[int], cause: Cause) -> None:
        """Stop all hits on these. Each is zeroed as soon as nothing holds it."""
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

    def condemn_unused(self, since: float, cause: Cause) -> None:
        """Condemn the cached blocks that nothing has used since then, but the self-test's."""
        due = itertools.takewhile(lambda item: item[1] <= since, self._cached.items())
        owners = ((block, self._owner[block]) for block, _ in due)
        self.condemn([block for block, owner in owners if owner and not owner.is_reserved], cause)

    def wipe_null_block(self) -> None:
        """Zero the null block. A rank points a foreign entry at it, so a request may write it."""
        self._make_dirty([NULL_BLOCK], Cause.VIOLATION)

    # Steps

    @property
    def has_work(self) -> bool:
        return self._dirty is not None

    def close_step(self) -> BlockChanges:
        changes, self._changes = self._changes, BlockChanges([], [], {}, {})
        self._in_flight.append(self._dirty)
        if self._dirty:
            changes.scrub, self._dirty = list(self._dirty.blocks), None
        return changes

    def confirm_step(self) -> Scrub | None:
        """What the oldest step zeroed. Only now are those blocks clean."""
        return self._in_flight.popleft()

    def states(self) -> dict[str, int]:
        scrubs = filter(None, (self._dirty, *self._in_flight))
        ordered = {block for scrub in scrubs for block in scrub.blocks} - {NULL_BLOCK}
        dirty = sum(self._hold[block] == LOOSE and block not in self._cached for block in ordered)
        pinned, owned = len(self._hold) - self._hold.count(LOOSE), len(self._cached)
        clean = len(self._owner) - 1 - pinned - owned - dirty
        return {"clean": clean, "owned": owned, "pinned": pinned, "dirty": dirty}

    def _make_dirty(self, blocks: list[int], cause: Cause) -> None:
        self._dirty = scrub = self._dirty or Scrub(self._clock())
        dirty, grants = scrub.blocks, self._changes.grants
        owners, authors = self._owner, self._author
        if self._loaded:
            self._loaded.difference_update(blocks)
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
            scrub.counts.append((owner, cause, len(written)))
            if owner:
                owner.blocks[self.name].difference_update(theirs)
                owner.zeroing += len(written)
                if owner.is_reserved:
                    self._changes.witness.extend(written)
                    for block in self._pools.keys() & theirs:
                        self._changes.witness_pools[block] = self._pools.pop(block)
                    if cause in (Cause.EVICTED, Cause.PREEMPTED):
                        self.reserved_crowded_out += len(written)
