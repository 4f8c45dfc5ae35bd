"""Tells the supervisor what SGLang does with its pages, and does what the supervisor asks.

SGLang keeps page numbers on the device, where each read is a wait. So the hooks follow them on
the host, and the ledger is told of all their moves together, once a step.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from http import HTTPStatus
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.mem_cache.hicache_storage import PoolName

from kvseal.engines.contract import (
    PoolSpec,
    RankAcks,
    Slots,
    Supervisor,
    Ticket,
)
from kvseal.engines.sglang import mirrors, pool, requests
from kvseal.engines.sglang.free_list import FreeList
from kvseal.engines.sglang.host_mapping import HostMapping
from kvseal.engines.sglang.host_pages import HostPages
from kvseal.engines.sglang.patches import SCHEDULER
from kvseal.engines.sglang.pool import SPACE, STATES, WINDOWS
from kvseal.engines.sglang.states import States
from kvseal.engines.sglang.tree import Tree, shortest_hit
from kvseal.engines.sglang.windows import Claims, Windows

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
        self._host = HostPages(scheduler.tree_cache, supervisor)
        self.tree = Tree(scheduler.tree_cache, supervisor.ledger.spaces, self._live, self._host)
        self._ended: list[tuple[Ticket, Any]] = []  # with why, or None if it was retracted
        allocators, rows = pool.allocators(scheduler), scheduler.req_to_token_pool
        self._free = free = {
            space: FreeList(one, supervisor, space, self.tree.forget)
            for space, one in allocators.items()
        }
        free[SPACE].name_frees(SCHEDULER, allocators[SPACE], "free_segment", self._host.known)
        self._states = self._windows = None
        if STATES in free:
            self._states = States(rows, supervisor, free[STATES], drafts=self._drafts)
        if WINDOWS in free:
            both = scheduler.token_to_kv_pool_allocator
            mapping = HostMapping(both, supervisor, self._host, free[SPACE], free[WINDOWS])
            self._windows = Windows(scheduler, supervisor, mapping)
        SCHEDULER.wrap(rows, "free", self._end_ticket)

    @property
    def unsettled(self) -> bool:
        moved = any(free.has_moved for free in self._free.values())
        return bool(moved or self._ended or self.tree.touched)

    def settle(self) -> None:
        """Read the notes. Call it between SGLang's calls, before and after using the supervisor."""
        ended, self._ended = self._ended, []
        for ticket, reason in ended:
            if reason is None:
                self.supervisor.preempt(ticket)
            self.supervisor.finish(ticket, aborted=isinstance(reason, FINISH_ABORT))
        self._report_moves()
        if self.tree.touched:
            self.tree.settle()
        if self.tree.sweep():
            self._report_moves()

    def _report_moves(self) -> None:
        for free in self._free.values():
            free.report()

    def note_loads(self, loads: Sequence[Any]) -> None:
        """No check comes before a load's write, so its pages are read, whatever the host knows."""
        self._report_moves()
        spaces, size = self.supervisor.ledger.spaces, self._spec.block_size
        for load in loads:
            self._pages.load_into(mirrors.read(load.device_indices, size))
            transfers = load.pool_transfers or ()
            for slots in (one.device_indices for one in transfers if one.name == PoolName.SWA):
                spaces[WINDOWS].load_into(mirrors.read(slots, size))
            if self._states:
                states = [one.device_indices for one in transfers if one.name == PoolName.MAMBA]
                self._states.note_load([slot for one in states for slot in mirrors.read(one, 1)])

    def prepare(self, batch: Any) -> list[Slots]:
        """Claim what a batch is about to use, and say what that is in each pool."""
        self.settle()
        sound = []
        if is_extend := batch.forward_mode.is_extend():
            sound = [self._start(one) for one in batch.reqs if one.kvseal.ticket is None]
        table, rows = batch.req_to_token_pool.req_to_token, batch.req_pool_indices
        destinations = batch.out_cache_loc
        # A mixed step takes pages for its prompts, and then for those that decode.
        taken = self._free[SPACE].pop_taken(calls=1 + batch.forward_mode.is_mixed())
        if self._drafts:
            # Only the device knows how many guesses were right, so a row counts to its very end.
            ends = [one.kv.kv_allocated_len for one in batch.reqs]
            lengths = np.array(ends, dtype=np.int64)
            new_tokens = np.array(batch.extend_lens) if is_extend else np.zeros_like(lengths)
            if not is_extend:  # the kernels take them from the row
                destinations = rows[:0]
            sound.append(self._claim(zip(batch.reqs, ends, ends, strict=True), taken))
        else:
            lengths = batch.seq_lens_cpu.numpy()
            new_tokens = np.array(batch.extend_lens) if is_extend else np.ones_like(lengths)
            kept = lengths - new_tokens
            at = (-kept % self._spec.block_size < new_tokens).nonzero()[0]
            growing = map(batch.reqs.__getitem__, at.tolist())
            gains = zip(growing, kept[at].tolist(), lengths[at].tolist(), strict=True)
            sound.append(self._claim(gains, taken))
        used = [Slots(lengths, new_tokens, table, rows, destinations)]
        if self._windows:
            used.append(self._windows.slots(batch, used[0]))
        if self._states:
            sound.append(self._states.claim(batch))
            used += self._states.slots(batch)
        if not all(sound):
            self.settle()
        return used

    def _grant(self, claims: Claims, *, shared: bool = False) -> bool:
        """Claim pages, and the window pool's that go with them."""
        if (sound := self.supervisor.claim(SPACE, claims)) and shared:
            self._pages.share(page for _, pages in claims for page in pages)
        if self._windows:
            sound &= self._windows.claim(claims, shared=shared)
        return sound

    def _start(self, request: Any) -> bool:
        """Give a request its ticket, and claim the prefix that the tree has found for it."""
        own = request.kvseal
        own.ticket = ticket = self.supervisor.admit(request.rid, own.holder, request)
        if not request.retracted_stain:
            hits = (
                request.cached_tokens_device,
                request.cached_tokens - request.cached_tokens_device,
            )
            self.supervisor.count_prompt(ticket, len(request.origin_input_ids), *hits)
        self._host.by_row[request.kv.req_pool_idx] = prefix = self._host.of_prefix(request)
        own.has_new_states = True
        return self._grant([(ticket, prefix)], shared=True)

    def _claim(self, rows: Iterable[tuple[Any, int, int]], taken: list[int]) -> bool:
        """Claim the pages that rows have gained. Each is a request, its old length and its new.

        The pages that were `taken` go to the requests in order, which saves reading who got which.
        """
        size, by_row, gains = self._spec.block_size, self._host.by_row, []
        for request, kept, length in rows:
            pages = by_row[row := request.kv.req_pool_idx]
            del pages[-(-kept // size) :]
            if len(pages) < (stop := -(-length // size)):
                gains.append((request.kvseal.ticket, row, len(pages), stop))
        if not gains:
            return True
        if len(taken) != sum(stop - start for _, _, start, stop in gains):
            table = self._scheduler.req_to_token_pool.req_to_token
            heads = [table[row, start * size : stop * size : size] for _, row, start, stop in gains]
            taken = (torch.cat(heads) // size).tolist()
        gained, claims = iter(taken), []
        for ticket, row, start, stop in gains:
            claims.append((ticket, pages := list(itertools.islice(gained, stop - start))))
            by_row[row] += pages
        return self._grant(claims)

    def free_orphans(self) -> None:
        """With no request running, free each page that is neither free nor in the tree."""
        for spec in self.supervisor.pools[: 1 + bool(self._windows)]:
            self._free[spec.name].free_all_but(spec.space.size, self.tree.blocks(spec.name))
        if self._windows:
            self._windows.unmap_all_but(self.tree.blocks(SPACE))
        self._report_moves()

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
        self._host.by_row.pop(req.kv.req_pool_idx, None)
        free_row(req)
        ticket, req.kvseal.ticket = req.kvseal.ticket, None
        if ticket:
            self._ended.append((ticket, req.finished_reason if req.finished() else None))
