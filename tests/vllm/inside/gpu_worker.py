"""What the hooks rely on in vLLM's GPU worker, which cannot start without a GPU.

Its real methods run here on stand-ins, with their kernels recorded. Those that need a whole model
are checked by their syntax trees.
"""

import ast
import inspect
import textwrap
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.v1.worker import gpu_worker, utils, worker_base
from vllm.v1.worker.gpu import block_table, model_runner
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states import mamba_hybrid
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from kvseal.engines.vllm import worker
from tests.vllm.inside.core import BLOCK, Core
from tests.vllm.inside.isolation import SECRET


def calls_in(function):
    """Each call in its body, in the order of the source."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return sorted(calls, key=lambda call: (call.lineno, call.col_offset))


def called_by(function):
    return [ast.unparse(call.func) for call in calls_in(function)]


def test_every_step_and_the_stop_go_through_the_methods_that_are_wrapped():
    wrapper = mock.Mock()
    worker_base.WorkerWrapperBase.execute_model(wrapper, step := object())
    worker_base.WorkerWrapperBase.shutdown(wrapper)
    assert wrapper.worker.mock_calls == [mock.call.execute_model(step), mock.call.shutdown()]
    assert "self.model_runner.execute_model" in called_by(gpu_worker.Worker.execute_model)
    assert "model_runner.shutdown" in called_by(gpu_worker.Worker.shutdown)


def test_the_tables_have_a_steps_changes_before_the_hook_and_are_read_only_after_it():
    changes = ["self.finish_requests", "self.add_requests", "self.update_requests"]
    changes += ["self.block_tables.apply_staged_writes"]
    reads = {"self.block_tables.gather_block_tables", "self.block_tables.compute_slot_mappings"}
    readers = {"self.kv_connector.pre_forward", "self.model"}
    watched = {*changes, "self.prepare_attn", *reads, *readers}
    calls = [call for call in called_by(GPUModelRunner.execute_model) if call in watched]
    assert calls[:5] == [*changes, "self.prepare_attn"]
    assert set(calls[5:]) == readers


class OnTheHost:
    """Stands for a tensor on the GPU, and for one that the host shares with it."""

    def __init__(self, shape, dtype, **_):
        self.gpu = torch.zeros(shape, dtype=dtype)
        self.np = self.gpu.numpy()

    def stage_write(self, row, start, values):
        self.np[row, start : start + len(values)] = values


@pytest.fixture
def runner(monkeypatch):
    """It has vLLM's real block tables, and has given the request "a" their third row."""
    monkeypatch.setattr(block_table, "StagedWriteTensor", OnTheHost)
    monkeypatch.setattr(block_table, "UvaBackedTensor", OnTheHost)
    sizes = {"block_sizes": [BLOCK], "max_num_blocks_per_group": [8], "max_num_reqs": 4}
    if "kernel_block_sizes" in inspect.signature(block_table.BlockTables).parameters:
        sizes["kernel_block_sizes"] = [BLOCK]
    runner = mock.MagicMock(pcp_manager=None)
    runner.block_tables = block_table.BlockTables(**sizes, max_num_batched_tokens=9, device="cpu")
    runner.req_states.req_id_to_index = {"a": 2}
    return runner


def test_the_tables_are_where_the_hook_reads_them_and_hold_the_schedulers_ids(runner):
    new = mock.MagicMock(req_id="a", block_ids=([5, 3, 9],))
    GPUModelRunner.add_requests(runner, mock.MagicMock(scheduled_new_reqs=[new]))
    rows, [(ids, lengths)] = worker._read_v2(runner)
    assert ids[rows["a"], : lengths[rows["a"]]].tolist() == [5, 3, 9]


def test_the_kernels_read_the_very_memory_that_the_hook_checks(runner, monkeypatch):
    kernels = {"_gather_block_tables_kernel": None, "_compute_slot_mappings_kernel": None}
    for name in kernels:
        monkeypatch.setattr(block_table, name, kernel := mock.MagicMock())
        kernels[name] = kernel["any grid"]
    batch = mock.MagicMock(idx_mapping=np.array([2]))
    batch.num_reqs_after_padding = batch.num_tokens_after_padding = 1
    GPUModelRunner.prepare_attn(runner, batch)
    _, [(ids, _)] = worker._read_v2(runner)
    for kernel in kernels.values():
        tensors = [one for one in kernel.call_args.args if isinstance(one, torch.Tensor)]
        assert [ids.data_ptr()] in [one.tolist() for one in tensors]


def test_the_runner_copies_blocks_in_the_tensors_that_are_scrubbed_by_the_schedulers_ids():
    calls = calls_in(GPUModelRunner.update_requests)
    [copy] = [call for call in calls if ast.unparse(call.func) == "copy_kv_cache_blocks_inplace"]
    tensors, blocks, _ = copy.args
    assert "self.kv_caches" in map(ast.unparse, ast.walk(tensors))
    assert ast.unparse(blocks) == "self.kv_cache_config.num_blocks"


def test_the_runner_has_a_zeroer_that_takes_block_ids_and_launches_one_kernel(monkeypatch):
    runner = mock.MagicMock()
    monkeypatch.setattr(model_runner, "KVBlockZeroer", made := mock.Mock())
    GPUModelRunner._init_kv_zero_meta(runner)
    assert runner.kv_block_zeroer is made.return_value

    monkeypatch.setattr(utils, "_zero_kv_blocks_kernel", kernel := mock.MagicMock())
    monkeypatch.setattr(utils, "async_tensor_h2d", lambda ids, **_: ids)
    utils.KVBlockZeroer.zero_block_ids(SimpleNamespace(_meta=[1] * 6, device=None), [5, 3])
    [launch] = kernel["any grid"].call_args_list
    assert [5, 3] in launch.args
    methods = {call.rpartition(".")[2] for call in called_by(utils.KVBlockZeroer.zero_block_ids)}
    assert not methods & {"synchronize", "item", "cpu", "tolist"}


def test_a_steps_plan_survives_the_way_to_a_worker():
    core = Core(False)
    core.run("a", SECRET)
    sent, writer = core.steps[0], MessageQueue(n_reader=1, n_local_reader=1)
    reader = MessageQueue.create_from_handle(writer.export_handle(), rank=0)
    writer.enqueue(sent)
    assert sent.kvseal_plan.changes["kv"].grants
    assert reader.dequeue(timeout=60).kvseal_plan == sent.kvseal_plan


def test_recurrent_states_are_copied_after_the_hook_and_by_the_tables_that_it_checks(runner):
    calls = called_by(GPUModelRunner.execute_model)
    assert calls.index("self.prepare_attn") < calls.index("self.model_state.preprocess_state")
    state = mock.MagicMock()
    state.cache_config.use_replayssm = False
    state._get_mamba_group_info.return_value = [0], None
    with mock.patch.object(mamba_hybrid, "MambaSpecDecodeGPUContext") as copier:
        copier.create.return_value.mamba_group_ids = [0]
        MambaHybridModelState.initialize_kv_cache(state, mock.MagicMock(), runner.block_tables)
    [table] = state._mamba_ctx.initialize_from_forward_context.call_args.args[3]
    assert table is worker._read_v2(runner)[1][0].blocks
