"""Which of vLLM's tensors make up each pool's entries in the store, and what their bytes mean."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.kv_cache_interface import MambaSpec

from kvseal.engines.contract import BlockFormat, Layout, Transfer, unknown_layout
from kvseal.engines.launch import draft
from kvseal.engines.settings import unsupported_by_store

# Raise it when the bytes of a block's row change their meaning: old entries then become misses.
ROW_FORMAT = 1


def require_storable(cache: Any) -> None:
    """Raise ConfigError unless a hit is a matter of each group's blocks alone."""
    for group in cache.kv_cache_groups:
        # Up to 0.32, a group's spec says it.
        is_cacheable = getattr(group, "kv_cache_spec", group).prefix_cacheable
        if not (group.enable_kv_transfer and is_cacheable):
            raise unsupported_by_store("a model that rebuilds a part of its cache after each hit")


@dataclass(frozen=True)
class Share:
    """What one rank holds of the store's entries, by pool. A pipeline stage may lack a pool."""

    layouts: dict[int, Layout]
    formats: dict[int, BlockFormat]
    copies: int
    """How many ranks hold these very bytes, as all do with MLA."""
    copy: int
    """Which of them this one is."""

    def to_load(self, transfer: Transfer) -> Transfer:
        return self._part(transfer, slice(None))

    def to_save(self, transfer: Transfer) -> Transfer:
        """Ranks with the same bytes save the blocks in turn."""
        return self._part(transfer, slice(self.copy, None, self.copies))

    def _part(self, transfer: Transfer, which: slice) -> Transfer:
        """A part with no blocks is kept, since every rank must report the end of every transfer."""
        which = which if transfer.pool in self.formats else slice(0)
        fingerprints, blocks = transfer.fingerprints[which], transfer.blocks[which]
        return replace(transfer, fingerprints=fingerprints, blocks=blocks)


def share_of(config: Any, cache: Any, tensors: Mapping[str, torch.Tensor]) -> Share:
    parallel, layers = config.parallel_config, config.compilation_config.static_forward_context
    rank, copies = get_tensor_model_parallel_rank(), cache.kv_tp_replicas
    common = [ROW_FORMAT, rank - rank % copies, parallel.tensor_parallel_size]
    common += [config.cache_config.cache_dtype, *filter(None, [draft.stamped()])]
    # Replicas on other hardware may pick kernels that pack a block differently.
    kernels = [_kernel_of(layers[name]) for name in sorted(tensors)]
    is_whole = len(cache.kv_cache_groups) == parallel.pipeline_parallel_size == 1
    share = Share({}, {}, copies, rank % copies)
    for pool, group in enumerate(cache.kv_cache_groups):
        if not (specs := _specs_of(group)):
            continue
        for name, spec in specs.items():
            _require_whole_pages(tensors[name], spec, cache.num_blocks)
        names = sorted(tensors if is_whole else specs)
        layout = share.layouts[pool] = Layout([tensors[name] for name in names], cache.num_blocks)
        # Two groups or stages may be alike in all else, and one must never pass for the other.
        which = [] if is_whole else names
        described = [*common, layout.shape, *kernels, *which, *_states_in(specs)]
        share.formats[pool] = BlockFormat.of(layout.block_bytes, *described)
    return share


def _specs_of(group: Any) -> dict[str, Any]:
    """This rank's layers. Up to 0.32 a group has one spec, which may stand for several."""
    spec = getattr(group, "kv_cache_spec", group)
    specs = getattr(spec, "kv_cache_specs", {})
    return {name: specs.get(name, spec) for name in sorted(group.layer_names)}


def _require_whole_pages(tensor: torch.Tensor, spec: Any, blocks: int) -> None:
    """It must be [kernel blocks, heads, states, content], with any scales in that content.

    A state is a token's KV, that of several tokens in a compressed layer, or a recurrent one.
    """
    if tensor.dim() != 4 or len(tensor) * tensor.size(2) != blocks * spec.num_states:
        raise unknown_layout(tensor, blocks)
    if tensor[0, :, 0].nbytes != spec.num_heads * spec.state_content_size_bytes:
        raise unknown_layout(tensor, blocks)


def _kernel_of(layer: Any) -> str:
    return f"{layer.get_attn_backend().get_name()} {getattr(layer, 'isa', '')}"


def _states_in(specs: Mapping[str, Any]) -> list[str]:
    """What the bytes of recurrent layers are, which their tensors do not say."""
    return [f"{one.shapes} {one.dtypes}" for one in specs.values() if isinstance(one, MambaSpec)]
