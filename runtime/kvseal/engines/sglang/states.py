"""The recurrent states of Mamba and linear-attention layers. They have slots of their own.

A request works in one slot, and takes checkpoints in one or two more. The tree keeps a checkpoint
on the node at which it was taken, and a hit copies it into the new request's working slot.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName

from kvseal.engines.contract import NULL_BLOCK, Slots, Supervisor, Ticket
from kvseal.engines.sglang.patches import HYBRID
from kvseal.engines.sglang.pool import STATES


class States:
    def __init__(self, rows: Any, supervisor: Supervisor, *, drafts: bool) -> None:
        self._rows, self._supervisor, self._drafts = rows, supervisor, drafts
        self._ledger = supervisor.ledger.spaces[STATES]
        self._loaded_with: dict[int, list[int]] = {}
        HYBRID.wrap(rows, "set_mamba_ping_pong_slot", self._note_new_slot)

    def note_loads(self, loads: Iterable[Any]) -> None:
        """A state from the store goes to its request's slot, and to another for the tree."""
        for load in loads:
            transfers = [one for one in load.pool_transfers or () if one.name == PoolName.MAMBA]
            slots = [slot for one in transfers for slot in one.device_indices.tolist()]
            self._loaded_with |= dict.fromkeys(slots, slots)

    def claim(self, batch: Any) -> bool:
        """Claim the slots that its requests have been given since their last step."""
        if not (fresh := [one for one in batch.reqs if one.kvseal.has_new_states]):
            return True
        held = torch.stack([_slots_of(request.kv) for request in fresh]).tolist()
        claims, tickets = [], {}
        for request, slots in zip(fresh, held, strict=True):
            own, working = request.kvseal, slots[0]
            own.has_new_states, tickets[working] = False, own.ticket
            claims.append((own.ticket, [*slots, *self._loaded_with.get(working, ())]))
        self._loaded_with.clear()
        sound = self._supervisor.claim(STATES, claims)
        return self._check_copies(batch, tickets) and sound

    def slots(self, batch: Any) -> list[Slots]:
        """What a batch uses: each request's working slot, and then those for its checkpoints."""
        rows, count = batch.req_pool_indices, len(batch.reqs)
        none, table = np.zeros(count, np.int64), self._rows.req_index_to_mamba_index_mapping
        used = [Slots(none + 1, none, table[:, None], rows, rows[:0])]
        if self._rows.enable_mamba_extra_buffer:
            table = self._rows.req_index_to_mamba_ping_pong_track_buffer_mapping
            writers = self._checkpointing(batch)
            written = (np.arange(count) < writers).astype(np.int64)
            destinations = batch.mamba_track_indices[:writers] if writers else rows[:0]
            used.append(Slots(none + table.size(1), written, table, rows, destinations))
        return used

    def _checkpointing(self, batch: Any) -> int:
        """How many of its first requests have been told where a checkpoint goes.

        A step that verifies a draft reads that from the table, after the check.
        """
        mode = batch.forward_mode
        if batch.mamba_track_indices is None or (self._drafts and not mode.is_extend()):
            return 0
        return len(batch.reqs) - (len(batch.decoding_reqs) if mode.is_mixed() else 0)

    def _check_copies(self, batch: Any, tickets: dict[int, Ticket]) -> bool:
        """Point each copy or clearing that is outside its request's boundary at the null slot."""
        sound, sources = True, batch.mamba_cow_src_indices
        if sources is not None:
            targets = batch.mamba_cow_dst_indices
            for at, (source, target) in enumerate(torch.stack([sources, targets], 1).tolist()):
                if ticket := tickets.get(target):
                    sound &= self._supervisor.claim(STATES, [(ticket, [source])])
                if not (self._is_own(source, ticket) and self._is_own(target, ticket)):
                    sources[at] = targets[at] = NULL_BLOCK
        if (cleared := batch.mamba_clear_indices) is not None:
            for at, slot in enumerate(cleared.tolist()):
                if not self._is_own(slot, tickets.get(slot)):
                    cleared[at] = NULL_BLOCK
        return sound

    def _is_own(self, slot: int, ticket: Ticket | None) -> bool:
        return ticket is not None and self._ledger.owner_of(slot) is ticket.owner

    def _note_new_slot(self, give: Callable[..., None], req: Any, *args: Any) -> None:
        req.kvseal.has_new_states = True
        give(req, *args)


def _slots_of(kv: Any) -> torch.Tensor:
    working, checkpoints = kv.mamba_pool_idx.view(1), kv.mamba_ping_pong_track_buffer
    return working if checkpoints is None else torch.cat([working, checkpoints])
