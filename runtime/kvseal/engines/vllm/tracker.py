"""Tells the supervisor what vLLM does with its blocks, and does what the supervisor asks."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from vllm.v1.request import RequestStatus

from kvseal.core.errors import ConfigError
from kvseal.engines.contract import IdSpace, PoolKind, PoolSpec, Supervisor, Ticket
from kvseal.engines.launch import replica
from kvseal.engines.vllm.checkpoints import DetachedCheckpoints
from kvseal.engines.vllm.patches import SCHEDULER

# All groups draw on one pool of blocks.
SPACE = "kv"
# By exact type: each of their subclasses holds blocks in a way of its own.
KINDS = {
    "FullAttentionManager": PoolKind.PREFIX,
    "SlidingWindowManager": PoolKind.WINDOW,
    "ChunkedLocalAttentionManager": PoolKind.WINDOW,
    "MambaManager": PoolKind.CHECKPOINT,
}
FAR = 1 << 30


class PoolTracker:
    """The supervisor's `SchedulerHooks`.

    An owner is taken from the step's output, which is all that the workers go by. That costs
    nothing for a request whose blocks have not changed.
    """

    def __init__(self, scheduler: Any, revision: str) -> None:
        self._scheduler, config = scheduler, scheduler.vllm_config
        self._manager = manager = scheduler.kv_cache_manager
        self._groups, self._pool = manager.coordinator.single_type_managers, manager.block_pool
        space = IdSpace(SPACE, len(self._pool.blocks))
        pools = [_spec(str(at), group, space) for at, group in enumerate(self._groups)]
        if scheduler.mamba_partial_cache_hit:
            raise ConfigError(
                "a hit that ends inside a block (--prefix-match-unit, --mamba-block-size) is "
                "refused for Mamba or linear attention: it copies a state to a block in no table"
            )
        self._tables = list(map(_table, itertools.count(), self._groups, pools))
        findings = len(pools) * config.scheduler_config.max_num_seqs
        acks = replica.acks(
            config.parallel_config.world_size, config.max_concurrent_batches + 2, findings
        )
        # A draft head makes vLLM give up the last block of a hit.
        hit = scheduler.block_size * (2 if config.speculative_config else 1)
        hit *= bool(pools and config.cache_config.enable_prefix_caching)
        self.supervisor = Supervisor(self, pools, acks, revision=revision, hit_tokens=hit)
        self.tickets: dict[str, Ticket] = {}
        self.ended_in_error: list[Any] = []
        self._fresh: list[int] = []  # taken from the pool since the ledger was last told
        self.checkpoints = DetachedCheckpoints(manager, self._claim, config.max_concurrent_batches)
        if pools:
            self._blocks = self.supervisor.ledger.spaces[SPACE]
            SCHEDULER.wrap(self._pool, "get_new_blocks", self._taken)
            self._touch = SCHEDULER.wrap(self._pool, "touch", self._touched)
            self._free = SCHEDULER.wrap(self._pool, "free_blocks", self._freed)

    def check(self, output: Any) -> None:
        """Claim each block that this step adds to a request's table, copies, or loads."""
        self._report_fresh()
        supervisor, tickets, cached = self.supervisor, self.tickets, output.scheduled_cached_reqs
        grown, added = [], cached.new_block_ids
        for new in output.scheduled_new_reqs:
            grown.append((new.req_id, new.block_ids))
        # By place, so that the ids of the many that have no new block are never touched.
        for at in itertools.compress(range(len(added)), added):
            grown.append((cached.req_ids[at], added[at]))
        claims, ledger = [], supervisor.ledger
        for request_id, by_group in grown:
            ticket = tickets[request_id]
            span: tuple[int, ...] = ()
            for index, held, pool, spare in self._tables:
                claims.append((ticket, by_group[index]))
                stop = len(held[request_id])
                span += pool.span(stop - spare)[0] if pool else 0, stop
            ledger.plan.spans[request_id] = span
            if len(by_group) > 1 and ticket.owner.is_reserved:
                for index, blocks in enumerate(by_group):
                    self._blocks.note_pool(blocks, index)
        for load in getattr(output.kv_connector_metadata, "loads", ()):
            claims.append((tickets[load.request_id], load.blocks))
        if claims:
            supervisor.claim(SPACE, claims)
        if copies := output.kv_cache_block_copies:
            allowed = [copy for copy in copies if supervisor.may_copy(SPACE, copy[0], copy[1])]
            output.kv_cache_block_copies = allowed or None

    def _claim(self, request_id: str, block: int) -> bool:
        self._report_fresh()
        return self.supervisor.claim(SPACE, [(self.tickets[request_id], [block])])

    def end_in_error(self, request_ids: Iterable[str]) -> None:
        status = RequestStatus.FINISHED_ERROR
        self.ended_in_error += self._scheduler.finish_requests(request_ids, status)

    # What the supervisor asks

    def unindex(self, space: str, blocks: Collection[int]) -> None:
        self._pool.evict_blocks(set(blocks))
        # Freed again with no hash, they go first in line, ahead of blocks that are worth keeping.
        idle = [block for block in map(self._pool.blocks.__getitem__, blocks) if block.ref_cnt == 0]
        self._touch(idle)
        self._free(idle)

    def spoiled_by(self, ticket: Ticket) -> dict[str, set[int]]:
        sound = max(ticket.request.num_computed_tokens - ticket.request.num_in_flight_tokens, 0)
        detached = self.checkpoints.written_by(ticket.request_id)
        return {SPACE: self._blocks_from(ticket, sound) | detached} if self._groups else {}

    def holds(self, ticket: Ticket, spoiled: Mapping[str, Set[int]]) -> bool:
        return not self._blocks_from(ticket, 0).isdisjoint(spoiled[SPACE])

    def stop(self, tickets: Sequence[Ticket]) -> None:
        self.end_in_error([ticket.request_id for ticket in tickets])

    def _blocks_from(self, ticket: Ticket, token: int) -> set[int]:
        groups = zip(self._groups, self._manager.get_block_ids(ticket.request_id), strict=True)
        return {block for group, ids in groups for block in ids[token // group.block_size :]}

    # BlockPool has no listener, so its three ways in and out are wrapped.

    def _taken(self, take: Callable[[int], Any], num_blocks: int) -> Any:
        blocks = take(num_blocks)
        for block in blocks:
            self._fresh.append(block.block_id)
        return blocks

    def _touched(self, touch: Callable[[Any], None], blocks: Sequence[Any]) -> None:
        self._report_fresh()
        touch(blocks)
        self._blocks.share(block.block_id for block in blocks if not block.is_null)

    def _freed(self, free: Any, ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        self._report_fresh()
        free(blocks := list(ordered_blocks), *args, **kwargs)
        indexed = {
            block.block_id: block.block_hash is not None
            for block in blocks
            if block.ref_cnt == 0 and not block.is_null
        }
        if unkept := [block for block in self._blocks.release(indexed) if indexed[block]]:
            self.unindex(SPACE, unkept)

    def _report_fresh(self) -> None:
        """Tell the ledger of all the blocks that were taken one by one, before anything else."""
        if fresh := self._fresh:
            self._fresh = []
            self._blocks.allocate(fresh)


def _table(index: int, group: Any, pool: PoolSpec) -> tuple[int, Any, PoolSpec | None, int]:
    """A group's index, its requests' blocks, its pool if that gives blocks up, and its spare ones.

    Those end a recurrent layer's table, and are for the states after each draft token.
    """
    spare = getattr(group, "num_speculative_blocks", 0)
    return index, group.req_to_blocks, None if pool.kind is PoolKind.PREFIX else pool, spare


def _spec(name: str, group: Any, space: IdSpace) -> PoolSpec:
    if (kind := KINDS.get(type(group).__name__)) is None:
        raise ConfigError(
            f"a model whose cache needs {type(group).__name__} is refused: kvseal cannot yet check "
            "or scrub that kind of state"
        )
    chunk = getattr(group, "attention_chunk_size", 0)
    window = chunk or FAR - group.get_num_skipped_tokens(FAR) if kind is PoolKind.WINDOW else 0
    return PoolSpec(name, kind, space, group.block_size, window, chunked=bool(chunk))
