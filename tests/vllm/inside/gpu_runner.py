"""vLLM's GPU worker and model runner, with kvseal's hooks, on a simulated GPU.

Their real code takes each step, from the scheduler's output to the model's call. Their kernels and
kvseal's run under Triton's interpreter. Only the model and the sampler are stand-ins.
"""

import contextlib
import copy
import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.v1.worker import gpu_worker, worker_base
from vllm.v1.worker.gpu import block_table, buffer_utils, input_batch, model_runner, states
from vllm.v1.worker.gpu.model_states import mamba_hybrid

from kvseal.engines.vllm import worker
from kvseal.state.device_tables import DeviceCheck
from kvseal.state.kernels import choice
from tests.gpu.simulated import SimulatedGpu
from tests.vllm.inside import core
from tests.vllm.inside.core import BLOCK, ENV, RIGHT, WRONG, Core

ROWS, TOKENS, CPU = 1024, 256, torch.device("cpu")
SECRET, OTHER = list(range(1000, 1000 + BLOCK + 2)), list(range(2000, 2000 + BLOCK + 2))


class SharedWithTheGpu:
    def __init__(self, size, dtype):
        self.cpu = torch.zeros(size, dtype=dtype)
        self.np = self.cpu.numpy()

    def uva(self, n=None):
        return self.cpu[:n]


@pytest.fixture(scope="module")
def kernels():
    """vLLM found no Triton, and left its kernels as plain functions."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(ENV, TRITON_INTERPRET="1"))
        stack.enter_context(mock.patch.object(sys, "path", [*sys.path, ENV["TRITON_PACKAGE"]]))
        import triton

        for module in (block_table, buffer_utils, input_batch):
            changes = {"triton": triton, "tl": triton.language}
            for name, one in vars(module).items():
                if inspect.isfunction(one) and inspect.getsource(one).startswith("@triton.jit"):
                    changes[name] = triton.jit(one)
            stack.enter_context(mock.patch.multiple(module, **changes))
        buffers = dict.fromkeys(
            {"UvaBuffer", "NonUvaBuffer"} & {*vars(buffer_utils)}, SharedWithTheGpu
        )
        stack.enter_context(mock.patch.multiple(buffer_utils, **buffers))
        yield


def made(kind, **arguments):
    """Releases differ in what they take."""
    wanted = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in arguments.items() if name in wanted})


def eagerly(num_reqs, num_tokens, *_, **__):
    describe = model_runner.BatchExecutionDescriptor
    return describe(cg_mode=CUDAGraphMode.NONE, num_tokens=num_tokens, num_reqs=num_reqs)


class Runner(model_runner.GPUModelRunner):
    """Each feature that is not set here is off."""

    def __init__(self, blocks, windows):
        self.vllm_config = config = core.config()
        self.model_config, self.parallel_config = config.model_config, config.parallel_config
        self.observability_config = config.observability_config
        self.device, self.max_num_reqs, self.decode_query_len = CPU, ROWS, 1
        vars(self).update(dp_size=1, dcp_size=1)
        self.is_first_pp_rank = self.is_last_pp_rank = True
        whole = torch.zeros(3, blocks, BLOCK, 1, 2)
        self.kv_caches, self.replayssm_block_copy_tensors = list(whole.transpose(2, 3)), []
        self.kv = self.kv_caches[-1]
        self.kv_cache_config = SimpleNamespace(
            num_blocks=blocks,
            kv_cache_tensors=[SimpleNamespace(block_stride=whole[0, 0].nbytes)],
            kv_cache_groups=[core.group()],
        )
        layers = {str(n): SimpleNamespace(kv_cache=kv) for n, kv in enumerate(self.kv_caches)}
        self.compilation_config, self.attn_groups = (
            SimpleNamespace(static_forward_context=layers),
            [],
        )
        sizes = {"max_num_reqs": ROWS, "max_num_batched_tokens": TOKENS, "device": CPU}
        self.req_states = made(
            states.RequestState,
            max_model_len=TOKENS,
            num_speculative_steps=0,
            vocab_size=9,
            **sizes,
        )
        self.block_tables = made(
            block_table.BlockTables,
            **dict.fromkeys(("block_sizes", "kernel_block_sizes"), [BLOCK]),  # noqa: RUF024
            **{"max_num_blocks_per_group": [TOKENS // BLOCK], **sizes},
        )
        self.input_buffers = input_batch.InputBuffers(ROWS, TOKENS, CPU)
        unused = "sampler lora_state prompt_logprobs_worker draft_tokens_handler eplb step_timing"
        vars(self).update({name: mock.MagicMock() for name in [*unused.split(), "kv_connector"]})
        self.kv_connector.no_forward.return_value = None
        self.kv_connector.add_kv_checksums.return_value = None  # from 0.36 on
        self.model_state = mock.MagicMock(num_new_sampled_tokens_per_step=1)
        self.model_state.prepare_inputs.return_value = {}
        self.cudagraph_manager = SimpleNamespace(dispatch=eagerly)
        self.reads = {}

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

    def _merge_ec_connector_no_forward(self, _, output):
        return output

    def model(self, input_ids, **_):
        """It writes each token to its slot, and then reads each request's whole sequence."""
        batch, _, [table], [slots], *_ = self.model_state.prepare_attn.call_args.args
        for layer in self.kv_caches:
            layer[slots // BLOCK, 0, slots % BLOCK, 0] = input_ids.float()
        for name, row, length in zip(batch.req_ids, table, batch.seq_lens.tolist(), strict=False):
            self.reads[name] = self.kv[row.long(), 0, :, 0].flatten()[:length].tolist()
        self.req_states.num_computed_tokens.gpu[batch.idx_mapping] = batch.seq_lens
        self.req_states.last_sampled_tokens[batch.idx_mapping] = RIGHT
        return input_ids


class Worker(gpu_worker.Worker):
    def __init__(self, rank, runner, prompts):
        self.rank, self.model_runner, self.vllm_config = rank, runner, runner.vllm_config
        self.parallel_config = runner.parallel_config
        self.connector, self.prompts, self.read = None, prompts, {}

    __getattr__ = Runner.__getattr__

    def shutdown(self):
        """vLLM's would free the pool."""
        self.left = [bool(layer.any()) for layer in self.model_runner.kv_caches]

    def annotate_profile(self, _):
        return contextlib.nullcontext()


class GpuCore(Core):
    def __init__(self, asynchronous=True, **more):
        with mock.patch.multiple(core, Runner=Runner, Worker=Worker):
            super().__init__(asynchronous, **more)
        self.scheduler.use_v2_model_runner = True  # which the CPU build would not
        self.runner, self.read = self.worker.model_runner, self.worker.read
        self.wrapper = mock.Mock(worker=self.worker)
        self.workers = [SimpleNamespace(execute_model=self._execute, model_runner=self.runner)]

    def _execute(self, output):
        worker_base.WorkerWrapperBase.execute_model(self.wrapper, output)
        sampled = {}
        for name in output.num_scheduled_tokens:
            read = self.runner.reads[name]
            self.read.setdefault(name, set()).update(read)
            is_right = read == (self._prompts[name] + [RIGHT] * len(read))[: len(read)]
            sampled[name] = [RIGHT if is_right else WRONG]
        return core.model_output(sampled)

    def mislead(self, name, block):
        """Stage a wrong id, as the runner stages each change to its tables."""
        row = self.runner.req_states.req_id_to_index[name]
        self.runner.block_tables.block_tables[0].stage_write(row, 0, [block])


@pytest.fixture
def gpu(kernels):
    ranks = SimpleNamespace(is_first_rank=True, is_last_rank=True)
    with (
        mock.patch.object(gpu_worker, "get_pp_group", return_value=ranks),
        mock.patch.object(choice, "proof"),  # which takes the interpreter seconds
        (made := SimulatedGpu(triton=True)).installed(),
    ):
        yield made


def misled(engine):
    engine.add("victim", SECRET, "victim", max_tokens=4)
    engine.add("reader", OTHER, max_tokens=4)
    engine.step()
    engine.mislead("reader", engine.blocks_of("victim")[0])
    engine.drain()
    return engine.read["reader"] & set(SECRET)


def test_a_stock_runner_follows_a_wrong_id_to_anothers_block(gpu):
    assert misled(GpuCore(sealed=False))


def test_with_the_hooks_it_does_not_and_that_request_alone_is_stopped(gpu):
    engine = GpuCore()
    assert not misled(engine)
    assert engine.endings == {"reader": "error", "victim": "length"}
    assert engine.tokens["victim"] == [RIGHT] * 4
    guard = engine.worker._kvseal.guard
    assert all(
        "triton" in type(one).__module__
        for one in (guard._check.checks, guard.scrubbers["kv"]._zeroer)
    )

    assert engine.holding(SECRET[:1])
    worker_base.WorkerWrapperBase.shutdown(engine.wrapper)
    assert engine.worker.left == [False] * 3


def test_a_decode_step_that_takes_and_zeroes_a_block_keeps_to_its_budget(gpu):
    engine = GpuCore(blocks=3)
    engine.worker._kvseal.guard._clock = lambda: 0  # so no audit is due
    engine.run("earlier", SECRET[:BLOCK], "victim")
    engine.add("decoding", OTHER[:BLOCK], max_tokens=3)
    engine.step()
    assert engine.holding(SECRET)
    afresh = mock.patch.object(DeviceCheck, "_prepare", side_effect=AssertionError)
    with gpu.watched() as counts, afresh:
        engine.step()
    assert counts == {"launches": 3, "copies": 2, "bytes": counts["bytes"]}
    assert counts["bytes"] < 300  # of a table that has 1,024 rows
    assert not engine.holding(SECRET)
    engine.drain()
    assert engine.tokens["decoding"] == [RIGHT] * 3


def test_recurrent_states_and_the_connector_follow_only_tables_that_have_been_checked(gpu):
    engine, answered = GpuCore(), []
    runner, guard = engine.runner, engine.worker._kvseal.guard
    for reader in (runner.model_state.preprocess_state, runner.kv_connector.pre_forward):
        reader.side_effect = lambda *_, **__: answered.append(guard.answered)
    engine.run("a", SECRET)
    assert answered == [True, True]

    state = mock.MagicMock(**{"_get_mamba_group_info.return_value": ([0], None)})
    state.cache_config.use_replayssm = False
    with mock.patch.object(mamba_hybrid, "MambaSpecDecodeGPUContext") as copier:
        copier.create.return_value.mamba_group_ids = [0]
        initialize = mamba_hybrid.MambaHybridModelState.initialize_kv_cache
        initialize(state, mock.MagicMock(), runner.block_tables)
    [table] = state._mamba_ctx.initialize_from_forward_context.call_args.args[3]
    assert table is worker._ReadV2()(runner)[1][0].blocks


def test_a_block_that_the_runner_copies_is_one_that_is_scrubbed_by_the_same_id(gpu):
    engine = GpuCore()
    engine.run("a", SECRET)
    [source], step = engine.holding(SECRET), copy.copy(engine.steps[-1])
    step.kv_cache_block_copies = [(source, 9)]
    engine.runner.update_requests(step)
    assert engine.holding(SECRET) == [source, 9]
    engine.worker._kvseal.guard.scrubbers["kv"].zero([source, 9])
    assert not any(layer.any() for layer in engine.runner.kv_caches)


def test_a_steps_plan_survives_the_way_to_a_worker():
    engine = Core(False)
    engine.run("a", SECRET)
    sent, writer = engine.steps[0], MessageQueue(n_reader=1, n_local_reader=1)
    reader = MessageQueue.create_from_handle(writer.export_handle(), rank=0)
    writer.enqueue(sent)
    assert sent.kvseal_plan.changes["kv"].grants
    assert reader.dequeue(timeout=60).kvseal_plan == sent.kvseal_plan


def test_a_layer_that_shares_the_pools_memory_but_is_not_scrubbed_with_it_is_refused():
    engine = Core(False)
    runner = core.Runner(17, (0,))
    runner.kv, beside = torch.zeros(2, *runner.kv.shape)
    runner.kv_caches, layers = [runner.kv], runner.compilation_config.static_forward_context
    acks, specs = engine.scheduler.supervisor.acks, engine.scheduler.supervisor.pools
    for state, is_refused in ((runner.kv[:, :, :3], False), (beside, True)):
        layers["layer"].kv_cache = (runner.kv, state)
        why = core.refusal(worker.Hooks, core.Worker(0, copy.copy(runner), {}), acks, specs)
        assert ("layer is not scrubbed with the pool" in str(why)) == is_refused
