"""The worker's hooks: a sentry before each step, and a last scrub when the engine stops."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

from kvseal.core.errors import ConfigError, KvsealError
from kvseal.engines.launch import fatal, logs
from kvseal.engines.vllm.settings import VLLM
from kvseal.state.acks import Board, Shape
from kvseal.state.guard import RankGuard, Table
from kvseal.state.scrubber import Scrubber

log = logging.getLogger(__name__)


class Extension:
    """vLLM adds these methods to its worker, and the core calls them by name."""

    def kvseal_attach(self, path: str, shape: Shape, blocks: int, tables: int) -> None:
        with fatal.recording(), VLLM.hooking("worker"):
            logs.configure()
            self._kvseal = Hooks(self, Board(path, shape), blocks, tables)


class Hooks:
    def __init__(self, worker: Any, board: Board, blocks: int, tables: int) -> None:
        runner = worker.model_runner
        self._scrubber = _scrubber(runner, blocks)
        self._scrubber.zero_all()  # of what the warm-up wrote
        # Each method runs once the tables have this step's changes, and before any kernel.
        name, self._read = (
            ("prepare_attn", _read_v2)
            if hasattr(runner, "req_states")
            else ("_prepare_inputs", _read_v1)
        )
        self._runner = runner
        present = self._read(runner)[1][:tables]
        if len(present) < tables:
            raise ConfigError("this model is refused: a worker has too few block tables to check")
        self._guard = RankGuard(worker.rank % board.shape.ranks, board, self._scrubber, present)
        if has_kv_transfer_group():
            get_kv_transfer_group().bind_guard(self._guard)

        self._execute, worker.execute_model = worker.execute_model, self._execute_in_order
        self._shut_down, worker.shutdown = worker.shutdown, self._scrub_and_shut_down
        self._prepare = getattr(runner, name)
        setattr(runner, name, self._check_and_prepare)

    def _execute_in_order(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        """Ahead of vLLM's own block copies and the connector's loads, on the same stream."""
        self._guard.begin(scheduler_output.kvseal_plan)
        if not scheduler_output.total_num_scheduled_tokens:
            self._guard.skip()
        output = self._execute(scheduler_output, *args, **kwargs)
        if not self._guard.answered:
            fatal.record(error := KvsealError("vLLM took a step without the check of its tables"))
            raise error
        return output

    def _check_and_prepare(self, *args: Any, **kwargs: Any) -> Any:
        if not self._guard.answered:
            self._guard.check(*self._read(self._runner))
        return self._prepare(*args, **kwargs)

    def _scrub_and_shut_down(self) -> None:
        try:
            scrubber, self._scrubber = self._scrubber, Scrubber([], 0)
            scrubber.zero_all()
            if scrubber.device.type != "cpu":
                torch.accelerator.synchronize(scrubber.device)
            log.info("zeroed the KV pool")
        finally:
            self._shut_down()


def _read_v1(runner: Any) -> tuple[Mapping[str, int], Sequence[Table]]:
    """The older runner keeps its tables on the host, and copies them to the device each step."""
    batch = runner.input_batch
    tables = batch.block_table.block_tables
    return batch.req_id_to_index, [Table(t.block_table.cpu, t.num_blocks_per_row) for t in tables]


def _read_v2(runner: Any) -> tuple[Mapping[str, int], Sequence[Table]]:
    """The newer one has them on the device alone. Both its reads and its writes follow these."""
    tables = runner.block_tables
    lengths = np.asarray(getattr(tables.num_blocks, "np", tables.num_blocks))
    return runner.req_states.req_id_to_index, [
        Table(getattr(table, "gpu", table), length)
        for table, length in zip(tables.block_tables, lengths, strict=True)
    ]


def _scrubber(runner: Any, blocks: int) -> Scrubber:
    """The runner's list has every layer, a draft head's too, with the scheduler's block ids."""
    strides = {tensor.block_stride for tensor in runner.kv_cache_config.kv_cache_tensors}
    for layer in runner.kv_caches:
        if len(layer) // blocks * layer.stride(0) * layer.element_size() not in strides:
            raise ConfigError(
                "this KV layout is refused: its blocks are not where vLLM says; try "
                "--no-enable-extensible-kv-cache"
            )
    scrubber = Scrubber(runner.kv_caches, blocks)
    for name, layer in runner.compilation_config.static_forward_context.items():
        state = getattr(layer, "kv_cache", ())
        for tensor in [state] if isinstance(state, torch.Tensor) else state or ():
            if tensor.numel() and not scrubber.covers(tensor):
                raise ConfigError(f"the layer {name} is refused: it has state outside the KV pool")
    if scrubber.device.type != "cpu" and hasattr(runner, "_init_kv_zero_meta"):
        runner._init_kv_zero_meta()
        zeroer = getattr(runner, "kv_block_zeroer", None) or runner._kv_block_zeroer
        if not scrubber.adopt(zeroer.zero_block_ids):
            log.info("vLLM's zeroer does not cover a whole block, so torch does the scrubbing")
    return scrubber
