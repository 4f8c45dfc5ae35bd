"""What runs in each scheduler's process, in place of SGLang's own function for that.

SGLang logs a plugin that fails, and goes on without it. So none is used. It is handed this function
instead, and is told to use a radix cache that only this function registers: it starts with both, or
not at all.
"""

import os
from typing import Any

from kvseal.core.errors import ConfigError
from kvseal.engines.grammars import compilers
from kvseal.engines.launch import fatal, logs
from kvseal.engines.sglang.environment import BACKEND, RENDEZVOUS
from kvseal.engines.sglang.patches import SCHEDULER
from kvseal.engines.sglang.resolved import UNCHECKED
from kvseal.engines.sglang.settings import SGLANG

# HiCache wants 10 GiB free beyond its pool, which here is only for staging. Few pods have that.
SPARE_HOST_BYTES = 2**30


def run(*args: Any, **kwargs: Any) -> None:
    if RENDEZVOUS in os.environ:  # each data-parallel group has its own port, and so its file
        os.environ[RENDEZVOUS] += f"-{args[1].nccl_port}"
    with fatal.recording(), SGLANG.hooking("scheduler"):
        logs.configure()
        from sglang.srt.managers import scheduler
        from sglang.srt.mem_cache.pool_host import base as host_pool
        from sglang.srt.mem_cache.registry import register_radix_cache_backend

        from kvseal.engines.sglang.scheduler import SealedScheduler

        SCHEDULER.replace(scheduler, "Scheduler", SCHEDULER.subclass(SealedScheduler))
        register_radix_cache_backend(BACKEND, _radix_cache)
        SCHEDULER.replace(host_pool, "HICACHE_HOST_MEMORY_RESERVE_BYTES", SPARE_HOST_BYTES)
        compilers.install()
    scheduler.run_scheduler_process(*args, **kwargs)


def _radix_cache(context: Any) -> Any:
    from sglang.srt.mem_cache.registry import create_unified_radix_cache

    from kvseal.engines.sglang.offload import keys

    if context.is_hybrid_ssm and not (
        context.params.disable or context.params.enable_mamba_extra_buffer
    ):
        raise ConfigError(
            f"this hybrid model is refused: {UNCHECKED} its checkpoints; add --disable-radix-cache"
        )
    SCHEDULER.replace(context.params, "tree_core_backend", "python")
    if context.enable_hierarchical_cache:
        keys.install(context.server_args)
        if context.is_hybrid_swa:
            _make_room_to_stage_windows(context.params)
    return create_unified_radix_cache(context)


def _make_room_to_stage_windows(params: Any) -> None:
    """HiCache does not start unless the host can hold a window for a save and one for a load."""
    from sglang.srt.runtime_context import get_context, get_memory

    tokens = 2 * (params.sliding_window_size + 2 * params.page_size)
    if (ratio := tokens / params.token_to_kv_pool_allocator.size_swa) > get_memory().hicache_ratio:
        get_context().override("kvseal.windows", hicache_ratio=ratio)
