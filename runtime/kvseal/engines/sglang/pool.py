"""Finds the tensors of SGLang's pools, and refuses a pool that may keep others."""

from typing import Any

from torch import Tensor

from kvseal.core.errors import ConfigError
from kvseal.engines.contract import IdSpace, Pool, PoolKind, PoolSpec, account_for
from kvseal.engines.sglang.resolved import UNCHECKED
from kvseal.engines.sglang.reviewed import REVIEWED

SPACE, STATES, WINDOWS = "kv", "states", "windows"
# By exact type: each of their subclasses keeps scales, an index or a state beside these.
BUFFERS = {
    "MHATokenToKVPool": ("k_buffer", "v_buffer"),
    "MLATokenToKVPool": ("kv_buffer",),
    # Sparse attention. The indexer's keys go by the same pages, and each buffer holds its scales.
    "DSATokenToKVPool": ("kv_buffer", "index_k_with_scale_buffer"),
}
ALLOCATORS = {"TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator"}


def find(runner: Any, speculator: Any = None) -> list[Pool]:
    """The pools of the model's runner. A draft model's tensors go by the same pages."""
    allocator, by_space = runner.token_to_kv_pool_allocator, allocators(runner)
    size, pages = allocator.page_size, _pages(by_space[SPACE])
    pools = {"pool": allocator.get_kvcache()}
    runners = {"runner": runner}
    parts = _buffers(pools, "pool", size, pages)
    if speculator:
        draft = speculator.draft_worker.draft_runner
        pools["draft_pool"] = draft.token_to_kv_pool
        runners |= {"speculator": speculator, "drafter": speculator.draft_worker}
        runners["draft_runner"] = draft
        parts.append(_joined(_buffers(pools, "draft_pool", size, pages)))
    rows = runner.req_to_token_pool
    spec = PoolSpec(SPACE, PoolKind.PREFIX, IdSpace(SPACE, pages), size)
    found = [Pool(spec, _joined(parts), parts)]
    if WINDOWS in by_space:
        pools["window_pool"], pages = pools["pool"].swa_kv_pool, _pages(by_space[WINDOWS])
        parts = _buffers(pools, "window_pool", size, pages)
        # The check begins where each window does, and all that it finds from there on counts.
        spec = PoolSpec(WINDOWS, PoolKind.PREFIX, IdSpace(WINDOWS, pages), size)
        found.append(Pool(spec, _joined(parts), parts))
    if rows.mamba_pool:
        pools["state_pool"] = rows.mamba_pool
        found += _states(runner)
    holders = pools | {"allocator": allocator, "rows": rows}
    zeroed = [*(layer for pool in found for layer in pool.layers), *scratch(rows)]
    account_for(holders, zeroed, REVIEWED)
    account_for(holders | runners, zeroed, REVIEWED)
    return found


def allocators(runner: Any) -> dict[str, Any]:
    """Those of a runner or of its scheduler, by id space."""
    allocator, rows = runner.token_to_kv_pool_allocator, runner.req_to_token_pool
    found = {SPACE: allocator}
    if type(allocator).__name__ == "SWATokenToKVPoolAllocator" and not rows.mamba_pool:
        _require_known(allocator.get_kvcache(), {"SWAKVPool"})
        found = {SPACE: allocator.full_attn_allocator, WINDOWS: allocator.swa_attn_allocator}
    for one in found.values():
        _require_known(one, ALLOCATORS)
    if rows.mamba_pool:
        _require_known(rows.mamba_allocator, {"MambaSlotAllocator"})
        found[STATES] = rows.mamba_allocator
    return found


def scratch(rows: Any) -> list[Tensor]:
    """A hybrid's states after each of a draft's guesses: by layer, and by place in the batch."""
    if not rows.mamba_pool:
        return []
    tensors = vars(rows.mamba_pool.mamba_cache).items()
    states = [one for name, one in tensors if name.startswith("intermediate_ssm")]
    windows = getattr(rows.mamba_pool, "_intermediate_conv_window_phys", [])
    return [one for one in (*states, *windows) if one is not None]


def _states(runner: Any) -> list[Pool]:
    """The same slots, in SGLang's table of working states and in that of checkpoints."""
    rows, pool = runner.req_to_token_pool, runner.req_to_token_pool.mamba_pool
    kernels = getattr(runner.attn_backend, "linear_attn_backend", None)
    if rows.state.own_state is not None or (kernels and kernels.accept_count is not None):
        raise ConfigError(
            f"kernels that keep a recurrent state outside its slot are refused: {UNCHECKED} it"
        )
    _require_known(pool, {"MambaPool"})
    if pool._slot_siblings:
        raise ConfigError(f"a model with per-layer embeddings is refused: {UNCHECKED} their state")
    buffers = (*pool.mamba_cache.conv, pool.mamba_cache.temporal)
    layers = [layer for buffer in buffers if buffer.numel() for layer in buffer]
    names = ["working states", *["checkpoints"] * rows.enable_mamba_extra_buffer]
    space = IdSpace(STATES, pool.size + 1)
    return [Pool(PoolSpec(name, PoolKind.CHECKPOINT, space, 1), layers) for name in names]


def _buffers(pools: dict[str, Any], name: str, size: int, pages: int) -> list[list[Tensor]]:
    """The layers of each of a pool's buffers. If another wraps it, `pools` gains it."""
    if type(pool := pools[name]).__name__ in ("HybridLinearKVPool", "SWAKVPool"):
        pool = pools[f"attention_{name}"] = pool.full_kv_pool
    kind = _require_known(pool, BUFFERS)
    if kind == "MHATokenToKVPool" and pool.is_quantized_kv_cache:
        raise ConfigError(f"this --kv-cache-dtype is refused: {UNCHECKED} its scales")
    if kind == "DSATokenToKVPool" and pool.index_kpool > 1:
        raise ConfigError(f"a model with index_kpool is refused: {UNCHECKED} its pooled keys")
    if pool.page_size != size:
        raise ConfigError(f"a pool with pages of its own size is refused: {UNCHECKED} it")
    # A layer has a row for each slot, or else for each page. Some have rows to spare, and one that
    # uses another's keys has none.
    buffers = [
        [one[: pages * (size if one.dim() == 3 else 1)] for one in getattr(pool, its) if len(one)]
        for its in BUFFERS[kind]
    ]
    return list(filter(None, buffers))


def _pages(allocator: Any) -> int:
    return int(allocator.size // allocator.page_size + 1)


def _joined(parts: list[list[Tensor]]) -> list[Tensor]:
    return [layer for part in parts for layer in part]


def _require_known(part: object, known: Any) -> str:
    if (kind := type(part).__name__) not in known:
        raise ConfigError(f"a model whose cache needs {kind} is refused: {UNCHECKED} it")
    return kind
