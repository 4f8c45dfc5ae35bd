"""Finds the tensors of SGLang's KV pool, and refuses a pool that may keep others."""

from typing import Any

from kvseal.core.errors import ConfigError
from kvseal.engines.contract import IdSpace, Pool, PoolKind, PoolSpec, account_for
from kvseal.engines.sglang.resolved import UNCHECKED
from kvseal.engines.sglang.reviewed import REVIEWED

SPACE = "kv"
# By exact type: each of their subclasses keeps scales, an index or a state beside these.
BUFFERS = {"MHATokenToKVPool": ("k_buffer", "v_buffer"), "MLATokenToKVPool": ("kv_buffer",)}
ALLOCATORS = {"TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator"}


def find(runner: Any) -> Pool:
    allocator = runner.token_to_kv_pool_allocator
    pool, size = allocator.get_kvcache(), allocator.page_size
    for kind, known in ((type(pool).__name__, BUFFERS), (type(allocator).__name__, ALLOCATORS)):
        if kind not in known:
            raise ConfigError(f"a model whose cache needs {kind} is refused: {UNCHECKED} it")
    if type(pool).__name__ == "MHATokenToKVPool" and pool.is_quantized_kv_cache:
        raise ConfigError(f"this --kv-cache-dtype is refused: {UNCHECKED} its scales")
    pages = allocator.size // size + 1
    layers = [layer for name in BUFFERS[type(pool).__name__] for layer in getattr(pool, name)]
    holders = {"pool": pool, "allocator": allocator, "rows": runner.req_to_token_pool}
    account_for(holders, layers, REVIEWED)
    account_for(holders | {"runner": runner}, layers, REVIEWED)
    spec = PoolSpec(SPACE, PoolKind.PREFIX, IdSpace(SPACE, pages), size)
    # A layer has a row for each slot, or else for each page. Some have rows to spare.
    return Pool(spec, [layer[: pages * (size if layer.dim() == 3 else 1)] for layer in layers])
