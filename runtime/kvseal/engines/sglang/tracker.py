"""Tells the supervisor what SGLang does with its pages, and does what the supervisor asks.

SGLang keeps page numbers on the device, where each read is a wait. So the hooks only note what
happens, and the notes are read together, once a step.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.managers.req_types import FINISH_ABORT

from kvseal.engines.contract import NULL_BLOCK, Numbers, PoolSpec, RankAcks, Supervisor, Ticket
from kvseal.engines.sglang import requests
from kvseal.engines.sglang.patches import SCHEDULER
from kvseal.engines.sglang.pool import SPACE
from kvseal.engines.sglang.tree import Tree

STOPPED = "kvseal stopped the request"


class PoolTracker:
    """The supervisor's `SchedulerHooks`. A block is a page."""

    def __init__(self, scheduler: Any, spec: PoolSpec, acks: RankAcks, **settings: Any) -> None:
        self._scheduler, self._spec = scheduler, spec
        self._allocator = allocator = scheduler.token_to_kv_pool_allocator
        hit = 0 if scheduler.disable_radix_cache else spec.block_size
        self.supervisor = Supervisor(self, [spec], acks, hit_tokens=hit, **settings)
        self._pages = self.supervisor.ledger.spaces[SPACE]
        self.tree = Tree(scheduler.tree_cache, self._pages, self._live)
        self._moves: list[tuple[bool, torch.Tensor]] = []  # whether they were taken, and which
        self._ended: list[tuple[Ticket, Any]] = []  # with why, or None if it was retracted
        self._paged = spec.block_size > 1
        self._gives_back = "_release_page_ids" if self._paged else "free"
        for name in ("alloc", "alloc_extend", "alloc_decode", self._gives_back):
            SCHEDULER.wrap(allocator, name, self._note_moves)
        SCHEDULER.wrap(scheduler.req_to_token_pool, "free", self._end_ticket)

    @property
    def unsettled(self) -> bool:
        return bool(self._moves or self._ended or self.tree.touched)

    def settle(self) -> None:
        """Read the notes. Call it between SGLang's calls, before and after using the supervisor."""
        ended, self._ended = self._ended, []
        for ticket, reason in ended:
            if reason is None:
                self.supervisor.preempt(ticket)
            self.supervisor.finish(ticket, aborted=isinstance(reason, FINISH_ABORT))
        self.read_moves()
        if self.tree.touched:
            self.tree.settle()
        if self.tree.sweep():
            self.read_moves()

    def read_moves(self) -> None:
        moves, self._moves = self._moves, []
        for taken, numbers in moves:
            pages = numbers.tolist()
            if taken:
                self._pages.allocate(pages)
            else:
                self._pages.allocate(self.tree.forget(pages))
                self._pages.release(dict.fromkeys(pages, False))

    def start(self, request: Any) -> bool:
        """Give a request its ticket, and claim the prefix that the tree has found for it."""
        own, size = request.kvseal, self._spec.block_size
        own.ticket = ticket = self.supervisor.admit(request.rid, own.holder, request)
        if not request.retracted_stain:
            hits = (
                request.cached_tokens_device,
                request.cached_tokens - request.cached_tokens_device,
            )
            self.supervisor.count_prompt(ticket, len(request.origin_input_ids), *hits)
        row = self._scheduler.req_to_token_pool.req_to_token[request.kv.req_pool_idx]
        prefix = [slot // size for slot in row[: request.prefix_len : size].tolist()]
        if sound := self.supervisor.claim(SPACE, [(ticket, prefix)]):
            self._pages.share(prefix)
        return sound

    def claim(self, batch: Any, lengths: Numbers, new_tokens: Numbers) -> bool:
        """Claim the pages that this step's tokens are the first to be written in."""
        size, slots = self._spec.block_size, batch.out_cache_loc
        skipped = (new_tokens - lengths) % size
        if not len(growing := (skipped < new_tokens).nonzero()[0]):
            return True
        stops, pages = new_tokens.cumsum(), (slots.cpu().numpy() // size).tolist()
        starts = stops - new_tokens + skipped
        runs = zip(growing.tolist(), starts[growing].tolist(), stops[growing].tolist(), strict=True)
        claims = [(batch.reqs[at].kvseal.ticket, pages[a:b:size]) for at, a, b in runs]
        return self.supervisor.claim(SPACE, claims)

    def free_orphans(self) -> None:
        """With no request running, free each page that is neither free nor in the tree."""
        free = self._allocator.free_pages
        if lost := {*range(1, self._spec.space.size)}.difference(free.tolist(), self.tree):
            getattr(self._allocator, self._gives_back)(free.new_tensor(sorted(lost)))
            self.read_moves()

    # What the supervisor asks

    def unindex(self, space: str, blocks: Collection[int]) -> None:
        self.tree.unindex(blocks)

    def spoiled_by(self, ticket: Ticket) -> Mapping[str, list[int]]:
        """All that it wrote: a long prompt's chunk is in the tree before its check is read."""
        self.settle()
        return ticket.written

    def holds(self, ticket: Ticket, spoiled: Mapping[str, Set[int]]) -> bool:
        self.settle()
        return not ticket.ended and self.tree.holds_withdrawn(ticket.request)

    def stop(self, tickets: Sequence[Ticket]) -> None:
        self.settle()
        for request in [one for one in self._live() if one.kvseal.ticket in tickets]:
            request.skip_radix_cache_insert = True
            why = FINISH_ABORT(STOPPED, HTTPStatus.INTERNAL_SERVER_ERROR)
            self._scheduler.request_retirer.abort(
                request, reason=why, finished_reason=why.to_json()
            )

    def _live(self) -> Iterator[Any]:
        return requests.live(self._scheduler)

    def _note_moves(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note how the free list's end changes. A page from elsewhere in it fails its claim."""
        before = self._allocator.free_pages
        result = call(*args, **kwargs)
        after = self._allocator.free_pages
        if self.supervisor.violated:  # rows and nodes may since name the null page
            after = self._allocator.free_pages = after[after != NULL_BLOCK]
        if (taken := before.numel() - after.numel()) > 0:
            self._moves.append((True, before[:taken]))
        elif taken:
            self._moves.append((False, after[:-taken] if self._paged else after[taken:]))
        return result

    def _end_ticket(self, free_row: Callable[[Any], None], req: Any) -> None:
        free_row(req)
        ticket, req.kvseal.ticket = req.kvseal.ticket, None
        if ticket:
            self._ended.append((ticket, req.finished_reason if req.finished() else None))
