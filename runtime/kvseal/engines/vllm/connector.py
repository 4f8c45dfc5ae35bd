"""The KV connector. vLLM makes one in the scheduler, which plans, and one in each worker."""

import hashlib
import os
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.request import Request

from kvseal.core.encoding import encode
from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.engines.launch import adapters, fatal
from kvseal.engines.settings import unsupported_by_store
from kvseal.engines.vllm.offload.mover import Mover
from kvseal.engines.vllm.offload.planner import Planner
from kvseal.engines.vllm.offload.pool import Pool
from kvseal.engines.vllm.offload.transfer import Transfer
from kvseal.engines.vllm.resolved import DATA_PARALLEL_RANKS
from kvseal.state.acks import Board, Count
from kvseal.state.guard import RankGuard
from kvseal.state.ledger import Ledger, Owner, Ticket
from kvseal.state.snapshot import RESERVED_LABEL
from kvseal.store.entries import Entries
from kvseal.transfer.budget import Budget

# Raise it when the bytes of a block's row change their meaning: old entries then become misses.
ROW_FORMAT = 1


@dataclass
class Step(KVConnectorMetadata):  # type: ignore[misc]
    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)

    def anon_repr(self) -> str:
        """What vLLM logs when it crashes. Without this it would log every field."""
        return f"Step({len(self.loads)} loads, {len(self.saves)} saves)"


@dataclass
class Layout(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """All that decides, beyond the revision, what one rank's bytes mean."""

    digest: bytes
    block_bytes: int


class SealedConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any):
        super().__init__(vllm_config, role, kv_cache_config)
        with fatal.recording():
            self._pod = pod = Pod.from_env()
            if pod.store_url is None:
                raise ConfigError("KVSEAL_STORE_URL is not set")
            if len(kv_cache_config.kv_cache_groups) != 1:
                raise unsupported_by_store("a model that mixes kinds of attention or state")
            self._entries = Entries.connect(
                pod.store_url, ring=pod.ring, policy=pod.policy, prefix=pod.store_prefix
            )
        self._data_parallel_ranks = int(os.environ.get(DATA_PARALLEL_RANKS, 1))
        (group,) = kv_cache_config.kv_cache_groups
        # The block size moved from the group's spec to the group after vLLM 0.32.
        self._block_size: int = getattr(group, "kv_cache_spec", group).block_size
        self._step = Step()
        self._requests: dict[str, tuple[Request, Ticket]] = {}
        self._saves: deque[Owner] = deque()
        self._saves_retired = 0
        self._adapters = adapters.stamped()
        self._cached = 0
        self._halves: list[Planner | Mover] = []

    def shutdown(self) -> None:
        for half in self._halves:
            half.close()
        self._entries.close()

    # In the scheduler

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        (manager,) = kv_cache_manager.coordinator.single_type_managers
        # Any other kind gives blocks back, or writes over them, while the request runs.
        if (kind := type(manager).__name__) != "FullAttentionManager":
            raise unsupported_by_store(f"a model whose blocks need {kind}")

    def set_xfer_handshake_metadata(self, metadata: dict[int, Layout]) -> None:
        layouts = [layout.digest for layout in metadata.values()]
        block_bytes = sum(layout.block_bytes for layout in metadata.values())
        # The rate is the pod's, and each data-parallel rank has a scheduler of its own.
        budget = Budget(self._write_rate, block_bytes * self._data_parallel_ranks)
        self._planner = Planner(self._entries, self._pod, self._block_size, layouts, budget)
        self._halves.append(self._planner)

    def bind_ledger(self, ledger: Ledger, board: Board) -> None:
        self._ledger, self._board = ledger, board

    def begin(self, request: Request, ticket: Ticket) -> None:
        self._requests[request.request_id] = request, ticket
        salt, lora = ticket.owner.salt, request.lora_request
        if ticket.owner.bar or salt.tenant_label == RESERVED_LABEL or not _is_only_tokens(request):
            return
        if lora is None or lora.lora_name in self._adapters:
            adapter = lora and self._adapters[lora.lora_name]
            self._planner.begin(request.request_id, salt, request.prompt_token_ids, adapter)

    def get_num_new_matched_tokens(self, request: Request, cached: int) -> tuple[int | None, bool]:
        self._cached = cached
        tokens = self._planner.loadable(request.request_id, cached, request.num_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: Any, tokens: int) -> None:
        # vLLM comes straight here from the call above, for the same request.
        if tokens:
            (ids,) = blocks.get_block_ids()
            lease = self._ledger.lease(self._requests[request.request_id][1])
            load = self._planner.load(request.request_id, lease, ids, self._cached, tokens)
            self._step.loads.append(load)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        step, self._step = self._step, Step()
        for request_id, tokens in scheduler_output.num_scheduled_tokens.items():
            request, ticket = self._requests[request_id]
            computed = request.num_computed_tokens + tokens
            if not ticket.owner.bar and self._planner.has_unsaved(request_id, computed):
                lease, blocks = self._ledger.lease(ticket), self._blocks_of(request_id)
                if save := self._planner.save(request_id, lease, computed, blocks):
                    step.saves.append(save)
                    self._saves.append(ticket.owner)
                    self._ledger.begin_save(ticket.owner)
        return step

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.failed_recving:
            self._planner.load_failed(request_id)

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        self._requests.pop(request.request_id, None)
        self._planner.end(request.request_id)
        # Saves hold copies, so the blocks are free to go.
        return False, None

    def retire_saves(self) -> None:
        """Each rank ends its saves in order. A purge must wait for those that it has not."""
        while self._saves_retired < min(self._board.counts(Count.SAVES)):
            self._ledger.end_save(self._saves.popleft())
            self._saves_retired += 1

    def _write_rate(self) -> int | None:
        return self._ledger.snapshot.policy.max_write_rate

    def _blocks_of(self, request_id: str) -> list[int]:
        ids: list[int] = self._kv_cache_manager.get_block_ids(request_id)[0]
        return ids

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config = self._vllm_config
        names = sorted(kv_caches)
        with fatal.recording():
            tensors = [kv_caches[name] for name in names]
            pool = Pool(tensors, self._kv_cache_config.num_blocks, self._block_size)
            layers = [config.compilation_config.static_forward_context[name] for name in names]
            # Replicas on other hardware may pick kernels that pack a block differently.
            kernels = [
                f"{layer.get_attn_backend().get_name()} {getattr(layer, 'isa', '')}"
                for layer in layers
            ]
        rank, ranks = get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size
        dtype = config.cache_config.cache_dtype
        described = encode(ROW_FORMAT, rank, ranks, dtype, pool.shape, *kernels)
        self._layout = Layout(hashlib.sha256(described).digest(), pool.block_bytes)
        self._pool = pool

    def bind_guard(self, guard: RankGuard) -> None:
        provenance, layout = self._pod.provenance, self._layout.digest
        self._mover = Mover(self._entries, provenance, self._pool, layout, guard)
        self._halves.append(self._mover)

    def get_handshake_metadata(self) -> Layout:
        return self._layout

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for load in self._get_connector_metadata().loads:
            self._mover.start_load(load)

    def wait_for_save(self) -> None:
        for save in self._get_connector_metadata().saves:
            self._mover.save(save)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        # A warm-up step may come before the sentry does.
        ended = self._mover.finish_loads() if self._halves else {}
        failed = {request_id for request_id, worked in ended.items() if not worked}
        return KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    # Whole blocks move between steps, so nothing happens layer by layer and CUDA graphs stay whole.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass


def _is_only_tokens(request: Request) -> bool:
    """Whether the token ids and the adapter determine the KV, as the fingerprint assumes."""
    return (
        request.prompt_token_ids is not None
        and request.prompt_embeds is None
        and not request.mm_features
        and not request.resumable
    )
