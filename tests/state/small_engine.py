"""A small engine that is written to the contract alone, with any pools of the three kinds.

A block is one token. Each boundary's requests write its mark, so the tensors themselves say whose
data is where.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
import torch

from kvseal.engines.contract import (
    NULL_BLOCK,
    Pool,
    PoolKind,
    Supervisor,
    Table,
    TableGuard,
    Ticket,
)

ROWS, COLUMNS, SLOTS = 3, 6, 8


@dataclass(eq=False)
class Request:
    ticket: Ticket
    mark: int
    row: int
    tables: list[list[int]]
    """For each pool. A block that the request has left behind is null."""

    @property
    def length(self):
        return len(self.tables[0])


@dataclass
class Step:
    plan: object
    tables: dict[Request, list[list[int]]]
    violators: set[Request]
    transfers: list


@dataclass
class Allocator:
    """One id space: its free blocks, the longest free first, and its prefix index."""

    free: list[int]
    references: Counter = field(default_factory=Counter)
    index: dict = field(default_factory=dict)


class Rank:
    def __init__(self, acks, specs):
        self.specs = specs
        self.kv = {s.space.name: torch.zeros(s.space.size, SLOTS, dtype=torch.int32) for s in specs}
        self.tables = [
            Table(torch.zeros(ROWS, COLUMNS, dtype=torch.int32), np.zeros(ROWS, dtype=np.int32))
            for _ in specs
        ]
        pools = [Pool(spec, [self.kv[spec.space.name]]) for spec in specs]
        self.guard = TableGuard(acks, pools, self.tables)
        self.queue, self.transfers, self._in_row = deque(), [], {}

    def execute(self):
        step = self.queue.popleft()
        self.guard.begin(step.plan)
        for request, tables in step.tables.items():
            self._write_row(request, tables)
        self.guard.check({one.ticket.request_id: one.row for one in step.tables}, self.tables)
        for request, tables in step.tables.items():
            for pool, (spec, blocks) in enumerate(zip(self.specs, tables, strict=True)):
                start, stop = spec.span(len(blocks))
                used = self.tables[pool].blocks[request.row, start:stop].tolist()
                # A violator's output is thrown away, but it must still not touch another's block.
                assert request in step.violators or used == blocks[start:]
                self.use(request, pool, [block % spec.space.size for block in used])
        self.transfers += step.transfers

    def use(self, request, pool, blocks):
        kv = self.kv[self.specs[pool].space.name].numpy()
        assert set(kv[[block for block in blocks if block]].flat) <= {0, request.mark}
        kv[blocks, request.ticket.number % SLOTS] = request.mark

    def marks(self):
        """Those in each block but the null ones."""
        return [set(block) - {0} for kv in self.kv.values() for block in kv[1:].tolist()]

    def _write_row(self, request, tables):
        """As in vLLM, a rank is not told when a window leaves a block, and keeps its id."""
        is_new, self._in_row[request.row] = self._in_row.get(request.row) is not request, request
        for spec, table, blocks in zip(self.specs, self.tables, tables, strict=True):
            start = 0 if is_new else spec.span(len(blocks))[0]
            table.blocks.numpy()[request.row, start : len(blocks)] = blocks[start:]
            table.lengths[request.row] = len(blocks)


class Scheduler:
    def __init__(self, specs, acks, clock):
        self.specs, self.running = specs, []
        self.supervisor = Supervisor(self, specs, acks, revision="", hit_tokens=1, clock=clock)
        self.ledger = self.supervisor.ledger
        self.spaces = {s.space.name: Allocator(list(range(1, s.space.size))) for s in specs}

    def admit(self, name, holder, mark):
        row = min(set(range(ROWS)) - {request.row for request in self.running})
        request = Request(None, mark, row, [[] for _ in self.specs])
        request.ticket = self.supervisor.admit(name, holder, request)
        self.running.append(request)
        hit = 0 if request.ticket.owner.bar else self._longest_hit(holder)
        for pool, spec in enumerate(self.specs):
            request.tables[pool] += [NULL_BLOCK] * (first := spec.first_needed(hit))
            for column in range(first, hit):
                block = self.spaces[spec.space.name].index[holder, pool, column]
                self.ledger.spaces[spec.space.name].share([block])
                self._hold(request, pool, block)
        if not self.grow(request, whole=True):
            self.end(request)

    def grow(self, request, whole):
        """Give it one more token, if there is room."""
        wanted = Counter(spec.space.name for spec in self.specs)
        if request.length == COLUMNS or any(
            len(self.spaces[s].free) < n for s, n in wanted.items()
        ):
            return False
        column, holder = request.length, request.ticket.owner.holder
        for pool, spec in enumerate(self.specs):
            space, table = spec.space.name, request.tables[pool]
            self.unindex(space, [block := self.spaces[space].free[0]])
            self.ledger.spaces[space].allocate([block])
            if whole:
                self.spaces[space].index.setdefault((holder, pool, column), block)
            self._hold(request, pool, block)
            if spec.kind is PoolKind.CHECKPOINT and column:
                assert self.supervisor.may_copy(space, table[-2], block)
            for left in range(spec.first_needed(column)):
                self._release(space, table[left])
                table[left] = NULL_BLOCK
        spans = [end for spec in self.specs for end in spec.span(request.length)]
        self.ledger.plan.spans[request.ticket.request_id] = tuple(spans)
        return True

    def end(self, request, aborted=False, preempted=False):
        self.running.remove(request)
        for spec, table in zip(self.specs, request.tables, strict=True):
            for block in table:
                self._release(spec.space.name, block)
        if preempted:
            self.supervisor.preempt(request.ticket)
        self.supervisor.finish(request.ticket, aborted=aborted)

    # The supervisor's hooks

    def unindex(self, space, blocks):
        index = self.spaces[space].index
        self.spaces[space].index = {key: one for key, one in index.items() if one not in blocks}

    def spoiled_by(self, ticket):
        return ticket.written

    def holds(self, ticket, spoiled):
        tables = zip(self.specs, ticket.request.tables, strict=True)
        return any(spoiled[spec.space.name].intersection(table) for spec, table in tables)

    def stop(self, tickets):
        for ticket in tickets:
            self.end(ticket.request, aborted=True)

    def _longest_hit(self, holder):
        def is_hit(tokens):
            return all(
                (holder, pool, column) in self.spaces[spec.space.name].index
                for pool, spec in enumerate(self.specs)
                for column in range(spec.first_needed(tokens), tokens)
            )

        return max(filter(is_hit, range(COLUMNS)))

    def _hold(self, request, pool, block):
        space = self.spaces[name := self.specs[pool].space.name]
        if not space.references[block]:
            space.free.remove(block)
        space.references[block] += 1
        request.tables[pool].append(block)
        assert self.supervisor.claim(name, [(request.ticket, [block])])

    def _release(self, name, block):
        space = self.spaces[name]
        space.references[block] -= block != NULL_BLOCK
        if block == NULL_BLOCK or space.references[block]:
            return
        if self.ledger.spaces[name].release({block: block in space.index.values()}):
            self.unindex(name, [block])
            space.free.insert(0, block)
        else:
            space.free.append(block)
