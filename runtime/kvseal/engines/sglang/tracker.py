"""Tells the supervisor what SGLang does with its pages, and does what the supervisor asks.

SGLang keeps page numbers on the device, where each read is a wait. So the hooks only note what
happens, and the notes are read together, once a step.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from http import HTTPStatus
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.req_types import FINISH_ABORT

from kvseal.engines.contract import (
    Numbers,
    PoolSpec,
    RankAcks,
    Slots,
    Supervisor,
    Ticket,
)
from kvseal.engines.sglang import requests
from kvseal.engines.sglang.free_list import FreeList
from kvseal.engines.sglang.patches import SCHEDULER
from kvseal.engines.sglang.pool import SPACE, STATES
from kvseal.engines.sglang.states import States
from kvseal.engines.sglang.tree import Tree, shortest_hit

STOPPED = "kvseal stopped the request"


class PoolTracker:
    """The supervisor's `SchedulerHooks`. A block is a page."""

    def __init__(
        self, scheduler: Any, specs: Sequence[PoolSpec], acks: RankAcks, **settings: Any
    ) -> None:
        self._scheduler = scheduler
        self._spec = specs[0]
        self._drafts = not scheduler.spec_algorithm.is_none()
        hit = 0 if scheduler.disable_radix_cache else shortest_hit(scheduler.tree_cache)
        self.supervisor = supervisor = Supervisor(self, specs, acks, hit_tokens=hit, **settings)
        self._pages = supervisor.ledger.spaces[SPACE]
        self.tree = Tree(scheduler.tree_cache, supervisor.ledger.spaces, self._live)
        self._ended: list[tuple[Ticket, Any]] = []  # with why, or None if it was retracted
        rows, allocators = (
            scheduler.req_to_token_pool,
            {SPACE: scheduler.token_to_kv_pool_allocator},
        )
        self._states = None
        if STATES in supervisor.ledger.spaces:
            self._states = States(rows, supervisor, drafts=self._drafts)
            allocators[STATES] = rows.mamba_allocator
        self._free = {
            space: FreeList(one, supervisor, space, self.tree.forget)
            for space, one in allocators.items()
        }
        SCHEDULER.wrap(rows, "free", self._end_ticket)

    @property
    def unsettled(self) -> bool:
        moved = any(free.moves for free in self._free.values())
        return bool(moved or self._ended or self.tree.touched)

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
        for free in self._free.values():
            free.read()

    def note_loads(self, loads: Sequence[Any]) -> None:
        self.read_moves()
        if self._states:
            self._states.note_loads(loads)

    def prepare(self, batch: Any) -> list[Slots]:
        """Claim what a batch is about to use, and say what that is in each pool."""
        self.settle()
        sound = []
        if is_extend := batch.forward_mode.is_extend():
            sound = [self._start(one) for one in batch.reqs if one.kvseal.ticket is None]
        # A decode step's pages go to its requests in order, which saves reading who got which.
        taken = self._free[SPACE].only_take() * batch.forward_mode.is_decode()
        table, rows = batch.req_to_token_pool.req_to_token, batch.req_pool_indices
        destinations = batch.out_cache_loc
        if self._drafts:
            # Only the device knows how many guesses were right, so a row counts to its very end.
            lengths = np.array([one.kv.kv_allocated_len for one in batch.reqs], dtype=np.int64)
            new_tokens = np.array(batch.extend_lens) if is_extend else np.zeros_like(lengths)
            if not is_extend:  # the kernels take them from the row
                destinations = rows[:0]
            sound.append(self._claim_rows(batch.reqs, table, lengths, taken))
        else:
            lengths = batch.seq_lens_cpu.numpy()
            new_tokens = np.array(batch.extend_lens) if is_extend else np.ones_like(lengths)
            sound.append(self._claim(batch, lengths, new_tokens, taken))
        used = [Slots(lengths, new_tokens, table, rows, destinations)]
        if self._states:
            sound.append(self._states.claim(batch))
            used += self._states.slots(batch)
        if not all(sound):
            self.settle()
        return used

    def _start(self, request: Any) -> bool:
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
        own.claimed, own.has_new_states = len(prefix), True
        if sound := self.supervisor.claim(SPACE, [(ticket, prefix)]):
            self._pages.share(prefix)
        return sound

    def _claim(self, batch: Any, lengths: Numbers, new_tokens: Numbers, taken: list[int]) -> bool:
        """Claim the pages that this step's tokens are the first to be written in."""
        size, slots = self._spec.block_size, batch.out_cache_loc
        skipped = (new_tokens - lengths) % size
        if not len(growing := (skipped < new_tokens).nonzero()[0]):
            return True
        if len(taken) == len(growing):
            pairs = zip(growing.tolist(), taken, strict=True)
            grown = [(batch.reqs[at].kvseal.ticket, [page]) for at, page in pairs]
            return self.supervisor.claim(SPACE, grown)
        stops, pages = new_tokens.cumsum(), (slots.cpu().numpy() // size).tolist()
        starts = stops - new_tokens + skipped
        runs = zip(growing.tolist(), starts[growing].tolist(), stops[growing].tolist(), strict=True)
        claims = [(batch.reqs[at].kvseal.ticket, pages[a:b:size]) for at, a, b in runs]
        return self.supervisor.claim(SPACE, claims)

    def _claim_rows(
        self, batch: list[Any], table: torch.Tensor, lengths: Numbers, taken: list[int]
    ) -> bool:
        """Claim the pages that each row has gained since its last step."""
        size, gains = self._spec.block_size, []
        for request, pages in zip(batch, (-(-lengths // size)).tolist(), strict=True):
            own = request.kvseal
            if own.claimed < pages:
                row = table[request.kv.req_pool_idx]
                gains.append((own.ticket, row[own.claimed * size : pages * size : size]))
            own.claimed = pages
        if not gains:
            return True
        if len(taken) != sum(len(slots) for _, slots in gains):
            taken = (torch.cat([slots for _, slots in gains]) // size).tolist()
        gained = iter(taken)
        claims = [(ticket, list(itertools.islice(gained, len(slots)))) for ticket, slots in gains]
        return self.supervisor.claim(SPACE, claims)

    def free_orphans(self) -> None:
        """With no request running, free each page that is neither free nor in the tree."""
        self._free[SPACE].free_all_but(self._spec.space.size, self.tree.nodes[SPACE])
        self.read_moves()

    # What the supervisor asks

    def unindex(self, space: str, blocks: Collection[int]) -> None:
        self.tree.unindex(space, blocks)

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

    def _end_ticket(self, free_row: Callable[[Any], None], req: Any) -> None:
        free_row(req)
        ticket, req.kvseal.ticket = req.kvseal.ticket, None
        if ticket:
            self._ended.append((ticket, req.finished_reason if req.finished() else None))
