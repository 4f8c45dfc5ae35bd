"""Keeps the ledger in step with vLLM's block pool, and checks what the scheduler sends out."""

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from kvseal.core.errors import ConfigError
from kvseal.state.ledger import Ledger, Ticket
from kvseal.state.plan import Finding
from kvseal.state.report import Violation
from kvseal.state.snapshot import Cause, PolicySnapshot

FULL = "FullAttentionManager"
# These give a request's blocks up from the front or not at all, and keep nothing outside them.
MANAGERS = {FULL, "SlidingWindowManager", "ChunkedLocalAttentionManager"}
_id_of = operator.attrgetter("block_id")


class PoolTracker:
    """BlockPool has no listener, so its three ways in and out are wrapped.

    An owner is taken from the step's output, which is all that the workers go by. That costs
    nothing for a request whose blocks have not changed.
    """

    def __init__(self, manager: Any, snapshot: PolicySnapshot) -> None:
        self._manager = manager
        self._groups = manager.coordinator.single_type_managers
        for kind in sorted({type(group).__name__ for group in self._groups} - MANAGERS):
            raise ConfigError(
                f"a model whose cache needs {kind} is refused: kvseal cannot yet check or scrub "
                "that kind of state"
            )
        self._pool = pool = manager.block_pool
        self._take, self._touch, self._free = pool.get_new_blocks, pool.touch, pool.free_blocks
        pool.get_new_blocks, pool.touch, pool.free_blocks = self._taken, self._touched, self._freed
        self.ledger = Ledger(len(pool.blocks), snapshot, self._unindex)
        self._fresh: list[Any] = []  # taken from the pool since the ledger was last told

    def claim(self, ticket: Ticket, blocks: Iterable[int]) -> list[Violation]:
        self._report_fresh()
        foreign = self.ledger.claim(ticket, blocks)
        return [self._refuse(ticket, foreign)] if foreign else []

    def check(self, output: Any, tickets: Mapping[str, Ticket]) -> list[Violation]:
        """Each block that this step adds to a request's table, and each copy between blocks."""
        self._report_fresh()
        cached = output.scheduled_cached_reqs
        grown = [(new.req_id, new.block_ids) for new in output.scheduled_new_reqs]
        added_to = itertools.compress(cached.req_ids, cached.new_block_ids)
        grown += zip(added_to, filter(None, cached.new_block_ids), strict=True)
        claims = []
        spans: dict[str, tuple[int, ...]] = {}
        for index, group in enumerate(self._groups):
            held, slides = group.req_to_blocks, type(group).__name__ != FULL
            for request_id, added in grown:
                claims.append((tickets[request_id], added[index]))
                stop = len(held[request_id])
                start = _furthest_start(group, stop) if slides else 0
                spans[request_id] = (*spans[request_id], start, stop) if index else (start, stop)
        self.ledger.span_each(spans)
        violations = list(itertools.starmap(self._refuse, self.ledger.claim_each(claims).items()))
        if output.kv_cache_block_copies:
            violations += self._check_copies(output)
        return violations

    def is_litter(self, finding: Finding, computed: int) -> bool:
        """A worker is never told when a sliding window leaves a block, and keeps its id."""
        group = self._groups[finding.table]
        return bool(finding.column < group.get_num_skipped_tokens(computed) // group.block_size)

    def blocks_from(self, request_id: str, token: int) -> set[int]:
        groups = zip(self._groups, self._manager.get_block_ids(request_id), strict=True)
        return {block for group, ids in groups for block in ids[token // group.block_size :]}

    def _refuse(self, ticket: Ticket, foreign: list[int]) -> Violation:
        violation = Violation("scheduler", ticket, foreign[0], self.ledger.owner_of(foreign[0]))
        # If the prefix index led here, it would do so again for every retry.
        self.ledger.condemn(foreign, Cause.VIOLATION)
        return violation

    def _check_copies(self, output: Any) -> Iterator[Violation]:
        allowed = []
        for copy in output.kv_cache_block_copies:
            source, ticket = self.ledger.owner_of(copy[0]), self.ledger.author_of(copy[1])
            if ticket and source is ticket.owner:
                allowed.append(copy)
            elif ticket:
                yield Violation("scheduler", ticket, copy[0], source)
        output.kv_cache_block_copies = allowed or None

    def _taken(self, *args: Any, **kwargs: Any) -> Any:
        blocks = self._take(*args, **kwargs)
        self._fresh += blocks
        return blocks

    def _report_fresh(self) -> None:
        """Blocks are taken one by one. The ledger hears of them together, before anything else."""
        if fresh := self._fresh:
            self._fresh = []
            self.ledger.allocate(map(_id_of, fresh))

    def _touched(self, blocks: Sequence[Any]) -> None:
        self._report_fresh()
        self._touch(blocks)
        self.ledger.share(block.block_id for block in blocks if not block.is_null)

    def _freed(self, ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        self._report_fresh()
        blocks = list(ordered_blocks)
        self._free(blocks, *args, **kwargs)
        indexed = {
            block.block_id: block.block_hash is not None
            for block in blocks
            if block.ref_cnt == 0 and not block.is_null
        }
        if unkept := [block for block in self.ledger.release(indexed) if indexed[block]]:
            self._unindex(unkept)

    def _unindex(self, ids: Collection[int]) -> None:
        self._pool.evict_blocks(set(ids))
        # Freed again with no hash, they go first in line, ahead of blocks that are worth keeping.
        idle = [block for block in map(self._pool.blocks.__getitem__, ids) if block.ref_cnt == 0]
        self._touch(idle)
        self._free(idle)


def _furthest_start(group: Any, stop: int) -> int:
    """As far as a sliding window can get before the request needs another block."""
    return int(group.get_num_skipped_tokens(stop * group.block_size - 1) // group.block_size)
