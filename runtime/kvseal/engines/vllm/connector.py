"""vLLM's KV connector, which has the planner in the scheduler and a mover in each worker."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.request import Request

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.engines import contract
from kvseal.engines.contract import (
    BlockFormat,
    BlockStore,
    Budget,
    Mover,
    Planner,
    PoolKind,
    RankGuard,
    Supervisor,
    Ticket,
    Transfer,
)
from kvseal.engines.launch import adapters, fatal
from kvseal.engines.patches import nothing
from kvseal.engines.vllm import checkpoints, formats
from kvseal.engines.vllm.patches import CONNECTOR
from kvseal.engines.vllm.resolved import DATA_PARALLEL_RANKS, why_store_is_unused


@dataclass
class Step(base.KVConnectorMetadata):  # type: ignore[misc]
    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)

    def anon_repr(self) -> str:
        """What vLLM logs when it crashes. Without this it would log every field."""
        return f"Step({len(self.loads)} loads, {len(self.saves)} saves)"


@dataclass
class Formats(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    by_pool: dict[int, BlockFormat]


class SealedConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    requires_kv_delivery = False

    def __init__(self, vllm_config: VllmConfig, role: Any, kv_cache_config: Any) -> None:
        with fatal.recording():
            CONNECTOR.subclass(SealedConnector)
            super().__init__(vllm_config, role, kv_cache_config)
            self._pod = Pod.from_env()
            if self._pod.store_url is None:
                raise ConfigError("KVSEAL_STORE_URL is not set")
            self._entries = contract.connect(self._pod)
        self._step = Step()
        self._adapters = adapters.stamped()
        self._halves: list[Planner | Mover] = []

    def shutdown(self) -> None:
        for half in self._halves:
            half.close()
        self._entries.close()

    # In the scheduler

    def bind_supervisor(self, supervisor: Supervisor) -> None:
        # vLLM may turn prefix caching off as the model loads, when every rank has its connector.
        self._is_used = not why_store_is_unused(self._vllm_config)
        if self._is_used:
            formats.require_storable(self._kv_cache_config)
        self._supervisor = supervisor
        self._requests: dict[str, Request] = {}

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Formats]) -> None:
        supervisor, lookahead = self._supervisor, self._vllm_config.num_prefill_lookahead_tokens
        # The rate is the pod's, and each data-parallel rank has a scheduler of its own.
        budget = Budget(supervisor.ledger, int(os.environ.get(DATA_PARALLEL_RANKS, 1)))
        pools = range(len(supervisor.pools))
        by_rank = [list(map(rank.by_pool.get, pools)) for rank in metadata.values()]
        self._planner = Planner(
            supervisor, self._entries, self._pod, by_rank, budget, lookahead=lookahead
        )
        self._halves.append(self._planner)

    def begin(self, ticket: Ticket) -> None:
        request = self._requests[ticket.request_id] = ticket.request
        lora = request.lora_request
        is_measured = lora is None or lora.lora_name in self._adapters
        if self._is_used and is_measured and _is_only_tokens(request):
            adapter = lora and self._adapters[lora.lora_name]
            self._planner.begin(ticket, request.prompt_token_ids, adapter)

    def get_num_new_matched_tokens(self, request: Request, cached: int) -> tuple[int | None, bool]:
        self._cached = cached
        tokens = self._planner.loadable(request.request_id, cached, request.num_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: Any, tokens: int) -> None:
        # vLLM comes straight here from the call above, for the same request.
        if tokens:
            tables = blocks.get_block_ids()
            self._step.loads += self._planner.load(request.request_id, tables, self._cached, tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        step, self._step = self._step, Step()
        for name, tokens in scheduler_output.num_scheduled_tokens.items():
            # It may count drafts. They come after the prompt, and only that is saved.
            computed = self._requests[name].num_computed_tokens + tokens
            if self._planner.has_unsaved(name, computed):
                tables, states = self._blocks_of(name, scheduler_output)
                step.saves += self._planner.save(name, tables, computed, states)
        return step

    def _blocks_of(self, request_id: str, output: Any) -> tuple[list[list[int]], set[int]]:
        """The request's tables, and those of their blocks that hold the state at a column's end."""
        pools, manager = self._supervisor.pools, self._kv_cache_manager
        tables = list(map(list, manager.get_block_ids(request_id)))
        states = {
            block.block_id
            for pool, group in zip(pools, manager.coordinator.single_type_managers, strict=True)
            if pool.kind is PoolKind.CHECKPOINT
            for columns, block in enumerate(group.req_to_blocks[request_id], start=1)
            if block.block_hash_num_tokens == columns * pool.block_size
        }
        before = self._requests[request_id].num_computed_tokens
        for at, tokens, block in checkpoints.exported(output, request_id):
            columns, rest = divmod(before + tokens, pools[at].block_size)
            if not rest:
                tables[at][columns - 1] = block
                states.add(block)
        return tables, states

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.failed_recving:
            self._planner.load_failed(request_id)

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        self._requests.pop(request.request_id, None)
        self._planner.end(request.request_id)
        # Saves hold copies, so the blocks are free to go.
        return False, None

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        with fatal.recording():
            self._share = formats.share_of(self._vllm_config, self._kv_cache_config, kv_caches)

    def get_handshake_metadata(self) -> Formats:
        return Formats(self._share.formats)

    def bind_guard(self, guard: RankGuard) -> None:
        share, provenance = self._share, self._pod.provenance
        # In place of a pool that this rank lacks stands any other, and is given no block.
        own = share.formats.keys()
        pools = [at if at in own else min(own) for at in range(len(guard.specs))]
        stores = [BlockStore(self._entries, provenance, share.formats[at]) for at in pools]
        self._mover = Mover(guard, [share.layouts[at] for at in pools], stores)
        self._halves.append(self._mover)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if loads := self._get_connector_metadata().loads:
            self._mover.start_loads(list(map(self._share.to_load, loads)))

    def wait_for_save(self) -> None:
        if saves := self._get_connector_metadata().saves:
            self._mover.save(list(map(self._share.to_save, saves)))

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        # A warm-up step may come before the guard does.
        ended = self._mover.finish_loads() if self._halves else {}
        failed = {request_id for request_id, worked in ended.items() if not worked}
        return base.KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    wait_for_layer_load = save_kv_layer = nothing


def _is_only_tokens(request: Request) -> bool:
    """Whether the token ids and the adapter determine the KV, as the fingerprint assumes."""
    has_more = request.prompt_embeds is not None or request.mm_features or request.resumable
    return request.prompt_token_ids is not None and not has_more
