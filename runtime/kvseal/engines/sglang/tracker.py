"""Keeps the ledger in step with SGLang's allocator, its tree and its requests. A block is a page.

SGLang keeps page numbers on the device, where each read is a wait. So the hooks only note what
happens, and the notes are read together, once a step.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.managers.req_types import FINISH_ABORT

from kvseal.engines.sglang.tree import Tree
from kvseal.state.ledger import Ledger, Ticket
from kvseal.state.plan import NULL_BLOCK
from kvseal.state.report import Violation
from kvseal.state.rows import Numbers
from kvseal.state.snapshot import UNREADABLE, Cause, PolicySnapshot


class PoolTracker:
    def __init__(
        self, cache: Any, requests: Callable[[], Iterable[Any]], clock: Callable[[], float]
    ) -> None:
        self._allocator = allocator = cache.token_to_kv_pool_allocator
        self._rows = rows = cache.req_to_token_pool
        self.page_size: int = allocator.page_size
        self.pages: int = allocator.size // self.page_size + 1
        self.tree = Tree(cache, requests)
        self.ledger = Ledger(
            self.pages, PolicySnapshot(UNREADABLE, None, 0), self.tree.unindex, clock
        )
        self._moves: list[tuple[bool, torch.Tensor]] = []  # whether they were taken, and which
        self._ended: list[tuple[Ticket, Cause | None]] = []

        self.suspect = False
        """Since a violation, rows and nodes may name the null page in place of their own."""

        self._paged = self.page_size > 1
        self._gives_back = "_release_page_ids" if self._paged else "free"
        for name in ("alloc", "alloc_extend", "alloc_decode", self._gives_back):
            setattr(allocator, name, self._noting_moves(getattr(allocator, name)))
        self._free_row, rows.free = rows.free, self._end_ticket

    @property
    def unsettled(self) -> bool:
        return bool(self._moves or self._ended or self.tree.touched)

    def settle(self) -> None:
        """Call it between SGLang's own calls, before and after anything is asked of the ledger."""
        ended, self._ended = self._ended, []
        for ticket, cause in ended:
            if cause:
                self.ledger.abandon(ticket, cause)
            self.ledger.dismiss(ticket)
        self.read_moves()
        if self.tree.touched:
            self.tree.settle(self.ledger)
        if self.tree.sweep():
            self.read_moves()

    def read_moves(self) -> None:
        moves, self._moves = self._moves, []
        for taken, numbers in moves:
            pages = numbers.tolist()
            if taken:
                self.ledger.allocate(pages)
            else:
                self.ledger.allocate(self.tree.forget(pages))
                self.ledger.release(dict.fromkeys(pages, False))

    def seat(self, request: Any) -> list[Violation]:
        """A request starts, on whatever prefix the tree has found for it."""
        own, size = request.kvseal, self.page_size
        own.ticket = ticket = self.ledger.admit(request.rid, own.salt, own.identity)
        row = self._rows.req_to_token[request.kv.req_pool_idx]
        prefix = [slot // size for slot in row[: request.prefix_len : size].tolist()]
        violations = list(self._claim([(ticket, prefix)]))
        if not violations:
            self.ledger.share(prefix)
        return violations

    def claim(self, batch: Any, lengths: Numbers, new_tokens: Numbers) -> list[Violation]:
        """The pages that this step's tokens are the first to be written in."""
        size, slots = self.page_size, batch.out_cache_loc
        skipped = (new_tokens - lengths) % size
        if not len(growing := (skipped < new_tokens).nonzero()[0]):
            return []
        stops, pages = new_tokens.cumsum(), (slots.cpu().numpy() // size).tolist()
        starts = stops - new_tokens + skipped
        runs = zip(growing.tolist(), starts[growing].tolist(), stops[growing].tolist(), strict=True)
        claims = [
            (batch.reqs[at].kvseal.ticket, pages[start:stop:size]) for at, start, stop in runs
        ]
        return list(self._claim(claims))

    def free_orphans(self) -> None:
        """No request is running, so a page that is neither free nor in the tree was lost."""
        free = self._allocator.free_pages
        lost = {*range(1, self.pages)}.difference(free.tolist(), self.tree)
        if lost:
            getattr(self._allocator, self._gives_back)(free.new_tensor(sorted(lost)))
            self.read_moves()

    def _claim(self, claims: list[tuple[Ticket, list[int]]]) -> Iterator[Violation]:
        for ticket, foreign in self.ledger.claim_each(claims).items():
            yield Violation("scheduler", ticket, foreign[0], self.ledger.owner_of(foreign[0]))
            # If the tree led here, it would do so again for every retry.
            self.ledger.condemn(foreign, Cause.VIOLATION)

    def _noting_moves(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Should pages come from elsewhere in the list, their first claim is a violation."""

        def noting(*args: Any, **kwargs: Any) -> Any:
            before = self._allocator.free_pages
            result = call(*args, **kwargs)
            after = self._allocator.free_pages
            if self.suspect:
                after = self._allocator.free_pages = after[after != NULL_BLOCK]
            if (taken := before.numel() - after.numel()) > 0:
                self._moves.append((True, before[:taken]))
            elif taken:
                self._moves.append((False, after[:-taken] if self._paged else after[taken:]))
            return result

        return noting

    def _end_ticket(self, request: Any) -> None:
        self._free_row(request)
        ticket, request.kvseal.ticket = request.kvseal.ticket, None
        if ticket:
            self._ended.append((ticket, _cut_short_by(request)))


def _cut_short_by(request: Any) -> Cause | None:
    if not request.finished():
        return Cause.PREEMPTED
    return Cause.ABORTED if isinstance(request.finished_reason, FINISH_ABORT) else None
