"""A vLLM worker's guard: before each step, and for a last scrub when the engine stops."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

from kvseal.core.errors import ConfigError, KvsealError
from kvseal.engines.contract import Pool, PoolSpec, RankAcks, Table, TableGuard, account_for
from kvseal.engines.launch import fatal, logs
from kvseal.engines.launch.last_scrub import LastScrub
from kvseal.engines.vllm import recurrent
from kvseal.engines.vllm.patches import RUNNER_V1, RUNNER_V2, WORKER
from kvseal.engines.vllm.reviewed import REVIEWED
from kvseal.engines.vllm.settings import VLLM
from kvseal.engines.vllm.workspaces import Workspaces

log = logging.getLogger(__name__)


class Extension:
    """vLLM adds this method to its worker, and the core calls it by name."""

    def kvseal_attach(self, acks: RankAcks, specs: Sequence[PoolSpec]) -> None:
        with fatal.recording(), VLLM.hooking("worker"):
            logs.configure()
            self._kvseal = Hooks(self, acks, specs)


class Hooks:
    def __init__(self, worker: Any, acks: RankAcks, specs: Sequence[PoolSpec]) -> None:
        self._runner = runner = worker.model_runner
        patches, prepare, self._read = (
            (RUNNER_V2, "prepare_attn", _ReadV2())
            if hasattr(runner, "req_states")
            else (RUNNER_V1, "_prepare_inputs", _read_v1)
        )
        pools = _pools(runner, specs)
        self.guard = guard = TableGuard(acks.sender(worker.rank), pools, self._read(runner)[1])
        _require_scrubbed(runner, guard)
        self._workspaces = Workspaces(runner)
        guard.zero_all()
        self._last_scrub = LastScrub(worker.parallel_config.data_parallel_index)
        if has_kv_transfer_group():
            get_kv_transfer_group().bind_guard(guard)
        if patches is RUNNER_V1:
            recurrent.copy_by_checked_tables(runner)
        patches.wrap(runner, prepare, self._check_and_prepare)
        WORKER.wrap(worker, "execute_model", self._begin_and_execute)
        WORKER.wrap(worker, "shutdown", self._scrub_and_shut_down)

    def _begin_and_execute(self, execute: Callable[[Any], Any], scheduler_output: Any) -> Any:
        """Scrub ahead of vLLM's own block copies and the connector's loads, on the same stream."""
        is_empty = not scheduler_output.total_num_scheduled_tokens
        self._workspaces.before_step(is_empty=is_empty)
        self.guard.begin(scheduler_output.kvseal_plan)
        if is_empty:
            self.guard.skip()
        output = execute(scheduler_output)
        if not self.guard.answered:
            fatal.record(error := KvsealError("vLLM took a step without the check of its tables"))
            raise error
        return output

    def _check_and_prepare(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.guard.answered:
            self.guard.check(*self._read(self._runner))
        return prepare(*args, **kwargs)

    def _scrub_and_shut_down(self, shut_down: Callable[[], None]) -> None:
        try:
            self._workspaces.zero()
            self.guard.zero_all()
            self._last_scrub.done(self.guard.owned_blocks)
            self.guard.scrubbers.clear()  # vLLM now frees that memory, and may come here again
            log.info("zeroed the KV pool")
        finally:
            shut_down()


def _read_v1(runner: Any) -> tuple[Mapping[str, int], Sequence[Table]]:
    """The older runner's tables, which are on the host and are copied to the device each step."""
    batch = runner.input_batch
    tables = batch.block_table.block_tables
    return batch.req_id_to_index, [Table(t.block_table.cpu, t.num_blocks_per_row) for t in tables]


class _ReadV2:
    """The newer one's, which are on the device alone. Both its reads and its writes follow them.

    The check is quick if it is given the very tables that it had in the last step.
    """

    def __init__(self) -> None:
        self._sources: list[Any] = []
        self._tables: list[Table] = []

    def __call__(self, runner: Any) -> tuple[Mapping[str, int], Sequence[Table]]:
        tables = runner.block_tables
        sources = [getattr(tables.num_blocks, "np", tables.num_blocks)]
        sources += [getattr(table, "gpu", table) for table in tables.block_tables]
        if [*map(id, sources)] != [*map(id, self._sources)]:
            lengths, *blocks = self._sources = sources
            self._tables = [Table(*pair) for pair in zip(blocks, np.asarray(lengths), strict=True)]
        return runner.req_states.req_id_to_index, self._tables


def _pools(runner: Any, specs: Sequence[PoolSpec]) -> list[Pool]:
    """Each group's ids address all of the runner's layers, a draft head's too: they overlay."""
    strides = {tensor.block_stride for tensor in runner.kv_cache_config.kv_cache_tensors}
    for layer in runner.kv_caches:
        if (
            len(layer) // specs[0].space.size * layer.stride(0) * layer.element_size()
            not in strides
        ):
            raise ConfigError(
                "this KV layout is refused: its blocks are not where vLLM says; try "
                "--no-enable-extensible-kv-cache"
            )
    recurrent.require_reviewed(runner)
    layers = runner.compilation_config.static_forward_context.items()
    states = {name: getattr(layer, "kv_cache", None) for name, layer in layers}
    account_for({"kv_cache": states}, runner.kv_caches, {}, all_state=True)
    account_for({"runner": runner}, runner.kv_caches, REVIEWED)
    # A stage of a pipeline may have no layer of a group.
    cache, several = runner.kv_cache_config, len(specs) > 1
    return [
        Pool(
            spec, runner.kv_caches, overlaid=several and bool(cache.kv_cache_groups[at].layer_names)
        )
        for at, spec in enumerate(specs)
    ]


def _require_scrubbed(runner: Any, guard: TableGuard) -> None:
    """Refuse a layer that shares the pool's memory, but not the bytes of its blocks."""
    for name, layer in runner.compilation_config.static_forward_context.items():
        for tensor in tree_leaves(getattr(layer, "kv_cache", None)):
            is_state = isinstance(tensor, torch.Tensor) and tensor.numel() > 1
            if is_state and not any(one.covers(tensor) for one in guard.scrubbers.values()):
                raise ConfigError(
                    f"this KV layout is refused: {name} is not scrubbed with the pool"
                )
