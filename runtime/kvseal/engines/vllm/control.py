"""What the API process may ask of an engine core. vLLM runs such a call between two steps."""

from pathlib import Path
from typing import Any

from vllm.v1.engine.core import EngineCore

from kvseal.engines.launch import fatal


def install() -> None:
    """vLLM looks a utility call up by its name on the core."""
    for call in (attach, tick, evidence, purge_reserved):
        setattr(EngineCore, f"kvseal_{call.__name__}", call)


def attach(core: EngineCore) -> dict[str, Any]:
    """Put a sentry on every rank. Returns what the self-test needs to know."""
    scheduler = core.scheduler
    board, tables = scheduler.board, len(scheduler.kv_cache_config.kv_cache_groups)
    blocks = len(scheduler.kv_cache_manager.block_pool.blocks)
    with fatal.recording():
        try:
            core.collective_rpc("kvseal_attach", args=(board.path, board.shape, blocks, tables))
        finally:
            Path(board.path).unlink()
    return {
        "tables": tables,
        "block": scheduler.block_size,
        "caching": scheduler.cache_config.enable_prefix_caching,
    }


def tick(core: EngineCore) -> Any:
    return core.scheduler.tick()


def evidence(core: EngineCore) -> Any:
    return core.scheduler.report.evidence()


def purge_reserved(core: EngineCore) -> None:
    core.scheduler.ledger.purge_reserved()
