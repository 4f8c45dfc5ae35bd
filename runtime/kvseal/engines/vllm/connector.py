"""vLLM's KV connector, which has the planner in the scheduler and a mover in each worker."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.request import Request

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.engines import contract
from kvseal.engines.contract import (
    BlockFormat,
    BlockStore,
    Budget,
    Layout,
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
from kvseal.engines.settings import unsupported_by_store
from kvseal.engines.vllm.patches import CONNECTOR
from kvseal.engines.vllm.resolved import DATA_PARALLEL_RANKS

# Raise it when the bytes of a block's row change their meaning: old entries then become misses.
ROW_FORMAT = 1


@dataclass
class Step(base.KVConnectorMetadata):  # type: ignore[misc]
    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)

    def anon_repr(self) -> str:
        """What vLLM logs when it crashes. Without this it would log every field."""
        return f"Step({len(self.loads)} loads, {len(self.saves)} saves)"


@dataclass
class Formats(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    by_pool: list[BlockFormat]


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
        if [pool.kind for pool in supervisor.pools] != [PoolKind.PREFIX]:
            raise unsupported_by_store("a model that mixes kinds of attention or state")
        self._supervisor = supervisor
        self._requests: dict[str, Request] = {}

    def set_xfer_handshake_metadata(self, metadata: dict[int, Formats]) -> None:
        # The rate is the pod's, and each data-parallel rank has a scheduler of its own.
        budget = Budget(self._supervisor.ledger, int(os.environ.get(DATA_PARALLEL_RANKS, 1)))
        formats = [rank.by_pool for rank in metadata.values()]
        self._planner = Planner(self._supervisor, self._entries, self._pod, formats, budget)
        self._halves.append(self._planner)

    def begin(self, ticket: Ticket) -> None:
        request = self._requests[ticket.request_id] = ticket.request
        lora = request.lora_request
        if _is_only_tokens(request) and (lora is None or lora.lora_name in self._adapters):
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
            computed = self._requests[name].num_computed_tokens + tokens
            if self._planner.has_unsaved(name, computed):
                tables = self._kv_cache_manager.get_block_ids(name)
                step.saves += self._planner.save(name, tables, computed)
        return step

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
        config, cache = self._vllm_config, self._kv_cache_config
        rank, ranks = get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size
        names, blocks = sorted(kv_caches), cache.num_blocks
        with fatal.recording():
            # The block size moved from the group's spec to the group after vLLM 0.32.
            size = getattr(group := cache.kv_cache_groups[0], "kv_cache_spec", group).block_size
            for layer in kv_caches.values():  # [kernel blocks, heads, tokens, content]
                if layer.dim() != 4 or len(layer) * layer.size(2) != blocks * size:
                    raise contract.unknown_layout(layer, blocks)
            layout = Layout([kv_caches[name] for name in names], blocks)
            layers = [config.compilation_config.static_forward_context[name] for name in names]
            # Replicas on other hardware may pick kernels that pack a block differently.
            kernels = [
                f"{it.get_attn_backend().get_name()} {getattr(it, 'isa', '')}" for it in layers
            ]
        described = ROW_FORMAT, rank, ranks, config.cache_config.cache_dtype, layout.shape, *kernels
        self._layouts, self._formats = [layout], [BlockFormat.of(layout.block_bytes, *described)]

    def get_handshake_metadata(self) -> Formats:
        return Formats(self._formats)

    def bind_guard(self, guard: RankGuard) -> None:
        stores = [BlockStore(self._entries, self._pod.provenance, one) for one in self._formats]
        self._mover = Mover(guard, self._layouts, stores)
        self._halves.append(self._mover)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if loads := self._get_connector_metadata().loads:
            self._mover.start_loads(loads)

    def wait_for_save(self) -> None:
        if saves := self._get_connector_metadata().saves:
            self._mover.save(saves)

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
