"""A worker's side of Mamba and linear attention, whose state is one block for each request."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.worker import mamba_utils

from kvseal.core.errors import ConfigError
from kvseal.engines.vllm.patches import RECURRENT_V1
from kvseal.engines.vllm.reviewed import RECURRENT_CLASSES


def require_reviewed(runner: Any) -> None:
    """Raise ConfigError for a class that may keep a request's state outside its block.

    The start-up accounting does not look into a model's layers, or the runner's state for it.
    """
    layers = runner.compilation_config.static_forward_context.values()
    keepers = [layer for layer in layers if isinstance(layer, MambaBase)]
    if keepers and hasattr(runner, "model_state"):
        keepers.append(runner.model_state)
    for name in sorted({type(one).__name__ for one in keepers} - RECURRENT_CLASSES):
        raise ConfigError(
            f"a model with {name} is refused: kvseal does not yet know where that keeps its state"
        )


def copy_by_checked_tables(runner: Any) -> None:
    """Have the older runner copy a state from block to block by the tables that are checked.

    It would go by lists of its own. The newer one reads the tables.
    """

    def collect_checked(collect: Callable[..., None], *args: Any) -> None:
        *before, request, layers = args
        batch = runner.input_batch
        row = batch.req_id_to_index[request.req_id]
        checked = [one.block_table.np[row].tolist() for one in batch.block_table.block_tables]
        collect(*before, SimpleNamespace(block_ids=checked), layers)

    if runner.kv_cache_config.has_mamba_layers:
        RECURRENT_V1.wrap(mamba_utils, "collect_mamba_copy_meta", collect_checked)
