"""The recurrent states of Mamba and linear-attention layers. They have slots of their own.

A request works in one slot, and takes checkpoints in one or two more. The tree keeps a checkpoint
on the node at which it was taken, and a hit copies it into the new request's working slot.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from sglang.srt.managers.schedule_batch import ScheduleBatch

from kvseal.engines.contract import Slots, Supervisor
from kvseal.engines.sglang import mirrors
from kvseal.engines.sglang.free_list import FreeList
from kvseal.engines.sglang.patches import HYBRID, SCHEDULER
from kvseal.engines.sglang.pool import STATES

# The pools of working states and of checkpoints, which follow that of pages.
WORKING, CHECKPOINTS = 1, 2


class States:
    def __init__(self, rows: Any, supervisor: Supervisor, free: FreeList, *, drafts: bool) -> None:
        self._rows, self._supervisor, self._free, self._drafts = rows, supervisor, free, drafts
        self._loaded_with: dict[int, list[int]] = {}
        # In the next batch: the slot that each hit is copied from, and who starts at zero.
        self._sources: dict[Any, list[int]] = {}
        self._cleared: set[Any] = set()
        self._following = following = mirrors.Following()
        allocator = rows.mamba_allocator
        free.name_frees(SCHEDULER, allocator, "free", mirrors.known)
        SCHEDULER.wrap(allocator, "_do_alloc", self._take)
        HYBRID.wrap(allocator, "alloc_group_end", following.call)
        HYBRID.wrap(rows.state, "acquire", following.call)
        HYBRID.wrap(rows, "set_mamba_ping_pong_slot", self._note_new_slot)
        HYBRID.wrap(ScheduleBatch, "_collect_deferred_mamba_cow_and_clear", self._note_starts)

    def note_load(self, slots: list[int]) -> None:
        """A state from the store goes to its request's slot, and to another for the tree."""
        self._supervisor.ledger.spaces[STATES].load_into(slots)
        self._loaded_with |= dict.fromkeys(slots, slots)

    def claim(self, batch: Any) -> bool:
        """Claim the slots that its requests have been given since their last step."""
        claims = []
        for request in [one for one in batch.reqs if one.kvseal.has_new_states]:
            request.kvseal.has_new_states, kv = False, request.kv
            [working] = slots = mirrors.pages_of(kv.mamba_pool_idx)
            if (checkpoints := kv.mamba_ping_pong_track_buffer) is not None:
                slots += mirrors.pages_of(checkpoints)
            slots += [*self._loaded_with.get(working, ()), *self._sources.get(request, ())]
            claims.append((request.kvseal.ticket, slots))
        if claims:
            self._loaded_with.clear()
        return self._supervisor.claim(STATES, claims)

    def slots(self, batch: Any) -> list[Slots]:
        """What a batch uses: each request's working slot, and then those for its checkpoints."""
        rows, count = batch.req_pool_indices, len(batch.reqs)
        none, table = np.zeros(count, np.int64), self._rows.req_index_to_mamba_index_mapping
        working = Slots(none + 1, none, table[:, None], rows, rows[:0], WORKING)
        used = [working, *self._starts(batch, working._replace(lengths=none))]
        if self._rows.enable_mamba_extra_buffer:
            table = self._rows.req_index_to_mamba_ping_pong_track_buffer_mapping
            writers = self._checkpointing(batch)
            written = (np.arange(count) < writers).astype(np.int64)
            slots = batch.mamba_track_indices[:writers] if writers else rows[:0]
            used.append(Slots(none + table.size(1), written, table, rows, slots, CHECKPOINTS))
        return used

    def _starts(self, batch: Any, nothing: Slots) -> Iterable[Slots]:
        """The slots that are copied from, copied to, or cleared, as its requests start.

        A foreign one becomes the null slot, which is wiped when the violation is contained.
        """
        copying, cleared, self._sources, self._cleared = self._sources, self._cleared, {}, set()
        for slots, whose in (
            (batch.mamba_cow_src_indices, copying),
            (batch.mamba_cow_dst_indices, copying),
            (batch.mamba_clear_indices, cleared),
        ):
            if slots is not None:
                counts = np.array([one in whose for one in batch.reqs], dtype=np.int64)
                yield nothing._replace(new_tokens=counts, destinations=slots)

    def _checkpointing(self, batch: Any) -> int:
        """How many of its first requests have been told where a checkpoint goes.

        A step that verifies a draft reads that from the table, after the check.
        """
        mode = batch.forward_mode
        if batch.mamba_track_indices is None or (self._drafts and not mode.is_extend()):
            return 0
        return len(batch.reqs) - (len(batch.decoding_reqs) if mode.is_mixed() else 0)

    def _take(self, take: Callable[[int], Any], need_size: int) -> Any:
        if (slots := take(need_size)) is not None:
            mirrors.put(slots, self._free.last_take)
        return slots

    def _note_new_slot(self, give: Callable[..., None], req: Any, *args: Any) -> None:
        req.kvseal.has_new_states = True
        self._following.call(give, req, *args)

    def _note_starts(self, collect: Callable[..., None], batch: Any, reqs: list[Any]) -> None:
        for request in reqs:
            if (source := request.kv.mamba_cow_src_index) is not None:
                self._sources[request] = mirrors.pages_of(source)
            elif request.kv.mamba_needs_clear:
                self._cleared.add(request)
        collect(batch, reqs)
