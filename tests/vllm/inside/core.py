"""vLLM's real scheduler with kvseal's real hooks, round a "model" whose KV is its tokens."""

import copy
import dataclasses
import functools
import json
import operator
import os
import time
from collections import defaultdict, deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.exceptions import VLLMValidationError
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils, single_type_kv_cache_manager
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvseal.core.errors import KvsealError
from kvseal.core.pod import Pod
from kvseal.engines.vllm import connector, formats, launcher, worker
from kvseal.transfer import mover, planner
from tests.vllm import mounts

BLOCK = 32
# What the "model" answers if its table led it to its own KV, and if it did not.
RIGHT, WRONG = 7, 8
ENV = os.environ
STORE_URL = ENV.pop("KVSEAL_STORE_URL", None)
PARSER = make_arg_parser(FlexibleArgumentParser())
kv_cache_utils.init_none_hash(sha256)
# On a busy machine, one pass of the garbage collector outlasts these, and a hit becomes a miss.
planner.LOOKUP_SECONDS = mover.STALL_SECONDS = 60


def use_store(store):
    ENV["KVSEAL_STORE_URL"] = STORE_URL if store else ""


@staticmethod
def _as_if_with_triton(made, check=CpuPlatform.check_and_update_config):
    """The makers' latest wants Triton for its kernels, and none runs here."""
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        check(made)


@functools.cache
def _config(store, flags):
    use_store(store)
    args = ["--model", ENV["MODEL"], "--enforce-eager", "--max-model-len=1024", "--max-num-seqs=8"]
    args += [f"--block-size={BLOCK}", *flags, *launcher._own_args(Pod.from_env(), "unused")]
    with mock.patch.object(CpuPlatform, "check_and_update_config", _as_if_with_triton):
        return AsyncEngineArgs.from_cli_args(PARSER.parse_args(args)).create_engine_config()


def config(store=False, flags=(), **changes):
    """A name's `__` stands for a dot, and a dict for an object."""
    made = copy.deepcopy(_config(store, flags))
    use_store(store)
    for path, value in changes.items():
        parent, _, name = path.replace("__", ".").rpartition(".")
        owner = operator.attrgetter(parent)(made) if parent else made
        assert hasattr(owner, name), f"vLLM has no {path}"
        value = json.loads(json.dumps(value), object_hook=lambda fields: SimpleNamespace(**fields))
        object.__setattr__(owner, name, value)
    return made


def refusal(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except (KvsealError, VLLMValidationError) as error:
        return str(error)
    return None


def group(kind="FullAttention", block=BLOCK, **more):
    shape = {"block_size": block, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if hasattr(kv, "KVCacheGroupSpec"):
        return kv.KVCacheGroupSpec([kind], getattr(kv, f"{kind}Spec")(**shape, **more))
    manager = getattr(single_type_kv_cache_manager, f"{kind}Manager")
    layers = {kind: manager.layer_config(kv.AttentionSpec(**shape), **more)}
    return kv.KVCacheGroup.from_layers(layers)


def scheduler_for(settings, groups, blocks, block=BLOCK):
    settings.cache_config.num_gpu_blocks = blocks
    return settings.scheduler_config.get_scheduler_cls()(
        vllm_config=settings,
        kv_cache_config=kv.KVCacheConfig(blocks, [], groups),
        structured_output_manager=StructuredOutputManager(settings),
        block_size=block,
    )


def request(name, prompt, tenant="acme", max_tokens=1, salt=..., block=BLOCK, hasher=None, **more):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **more)
    hasher = hasher or kv_cache_utils.get_request_block_hasher(block, sha256)
    salt = mounts.signed(ENV, tenant) if salt is ... else salt
    return Request(name, list(prompt), params, None, cache_salt=salt, block_hasher=hasher)


def model_output(sampled, moved=None):
    fields = {
        "req_ids": list(sampled),
        "req_id_to_index": {name: index for index, name in enumerate(sampled)},
        "sampled_token_ids": list(sampled.values()),
        "kv_connector_output": moved
        and KVConnectorOutput(
            finished_recving=moved.finished_recving, failed_recving=moved.failed_recving
        ),
    }
    known = {field.name for field in dataclasses.fields(ModelRunnerOutput)}
    return ModelRunnerOutput(**{name: fields[name] for name in fields.keys() & known})


class Runner:
    """Keeps block tables from the scheduler's deltas, as vLLM's newer model runner does."""

    def __init__(self, blocks, windows, rows=8, columns=32):
        self.kv = torch.zeros(blocks, 1, BLOCK, 2)
        self.kv_caches, self.windows = [self.kv], windows
        stride = SimpleNamespace(block_stride=self.kv[0].nbytes)
        groups = [SimpleNamespace(layer_names=["layer"])] * len(windows)
        self.kv_cache_config = SimpleNamespace(kv_cache_tensors=[stride], kv_cache_groups=groups)
        layers = {"layer": SimpleNamespace(kv_cache=self.kv)}
        self.compilation_config = SimpleNamespace(static_forward_context=layers)
        self.attn_groups = []
        self.rows, self._free_rows = {}, list(range(rows))
        self.tables = torch.zeros(len(windows), rows, columns, dtype=torch.int32)
        self.lengths = np.zeros((len(windows), rows), dtype=np.int32)
        self.req_states = SimpleNamespace(req_id_to_index=self.rows)
        self.block_tables = SimpleNamespace(block_tables=list(self.tables), num_blocks=self.lengths)

    def update(self, output):
        """Returns how many tokens of each scheduled request were computed before."""
        for name in (output.finished_req_ids | output.preempted_req_ids) & self.rows.keys():
            self._free_rows.append(self.rows.pop(name))
        cached = output.scheduled_cached_reqs
        news = [(n.req_id, n.block_ids, n.num_computed_tokens) for n in output.scheduled_new_reqs]
        news += zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True)
        for name, groups, _ in news:
            if name not in self.rows:
                self.rows[name] = self._free_rows.pop()
                self.lengths[:, self.rows[name]] = 0
            for index, ids in enumerate(groups or ()):
                start = self.lengths[index, self.rows[name]]
                self.tables[index, self.rows[name]].numpy()[start : start + len(ids)] = ids
                self.lengths[index, self.rows[name]] += len(ids)
        return {name: computed for name, _, computed in news}

    def prepare_attn(self):
        pass

    def attend(self, name, tokens, computed):
        """Writes the tokens from `computed` on, and returns what it then read and should have."""
        read, wanted = [], []
        slots = self.kv.numpy()[:, 0, :, 0]
        for table, window in zip(
            self.tables[:, self.rows[name]].numpy(), self.windows, strict=True
        ):
            at = np.arange(max(computed - window + 1, 0) if window else 0, len(tokens))
            new = at[at >= computed]
            slots[table[new // BLOCK], new % BLOCK] = np.array(tokens)[new]
            read += slots[table[at // BLOCK], at % BLOCK].tolist()
            wanted += tokens[at[0] :]
        return read, wanted


class Worker:
    parallel_config = SimpleNamespace(data_parallel_index=0)

    def __init__(self, rank, runner, prompts):
        self.rank, self.model_runner, self.connector = rank, runner, None
        self.read, self.meddle, self._prompts = defaultdict(set), None, prompts

    def execute_model(self, scheduler_output):
        output, runner, sampled = scheduler_output, self.model_runner, {}
        starts = runner.update(output)
        if self.meddle:
            self.meddle(runner)
        if output.total_num_scheduled_tokens:
            runner.prepare_attn()
        for name, count in output.num_scheduled_tokens.items():
            end, prompt = starts[name] + count, self._prompts[name]
            read, wanted = runner.attend(name, (prompt + [RIGHT] * end)[:end], starts[name])
            self.read[name].update(read)
            sampled[name] = [RIGHT if read == wanted else WRONG] * (end >= self.known[name])
        if self.connector is None:
            return model_output(sampled)
        self.connector.bind_connector_metadata(output.kv_connector_metadata)
        self.connector.start_load_kv(None)
        self.connector.wait_for_save()
        return model_output(sampled, self.connector.get_transfer_results(output.finished_req_ids))

    def shutdown(self):
        pass


class Core:
    """With asynchronous scheduling, a step is scheduled before the last one's output is taken."""

    def __init__(
        self, asynchronous, *, sealed=True, store=False, windows=(0,), blocks=17, **changes
    ):
        changes["scheduler_config__async_scheduling"] = asynchronous
        if not sealed:
            changes["scheduler_config__scheduler_cls"] = None
        settings = config(store, **changes)
        groups = [group("SlidingWindow", sliding_window=w) if w else group() for w in windows]
        self.scheduler = scheduler_for(settings, groups, blocks)
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.tokens, self.endings = defaultdict(list), {}
        self.steps, self._prompts, self._in_flight = [], {}, deque()
        self.depth = 2 if asynchronous else 1
        ranks = range(settings.parallel_config.world_size)
        self.workers = [Worker(rank, Runner(blocks, windows), self._prompts) for rank in ranks]
        self.worker, self.kv = self.workers[0], self.workers[0].model_runner.kv
        if store:
            self._connect(settings)
        if sealed:
            self._attach()

    def _connect(self, settings):
        cache = self.scheduler.kv_cache_config
        self.worker.connector = own = connector.SealedConnector(
            settings, KVConnectorRole.WORKER, cache
        )
        backend = SimpleNamespace(get_name=lambda: "TEST")
        layer = SimpleNamespace(get_attn_backend=lambda: backend)
        [name] = cache.kv_cache_groups[0].layer_names
        settings.compilation_config.static_forward_context[name] = layer
        with mock.patch.object(formats, "get_tensor_model_parallel_rank", return_value=0):
            own.register_kv_caches({name: self.kv})
        layouts = {(0, 0): own.get_handshake_metadata()}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(layouts)

    def _attach(self):
        supervisor = self.scheduler.supervisor
        for one in self.workers:
            with mock.patch.multiple(
                worker,
                has_kv_transfer_group=lambda one=one: one.connector,
                get_kv_transfer_group=lambda one=one: one.connector,
            ):
                worker.Extension.kvseal_attach(one, supervisor.acks, supervisor.pools)
        supervisor.acks.joined()

    def request(self, *args, **kwargs):
        return request(*args, **kwargs)

    def add(self, *args, **kwargs):
        return self.submit(self.request(*args, **kwargs))

    def submit(self, made):
        self._prompts[made.request_id] = list(made.prompt_token_ids)
        self.scheduler.add_request(made)
        return made

    def step(self, count=1):
        for _ in range(count):
            if self.scheduler.has_requests():
                self.steps.append(output := self.scheduler.schedule())
                for one in self.workers:
                    one.known = {n: r.num_tokens for n, r in self.scheduler.requests.items()}
                results = [one.execute_model(output) for one in self.workers]
                self._in_flight.append((output, self._merged(results)))
                if len(self._in_flight) < self.depth:
                    continue
            if self._in_flight:
                self._take(self.scheduler.update_from_output(*self._in_flight.popleft()))

    def _merged(self, results):
        return results[0]

    def _take(self, outputs):
        for output in (output for client in outputs.values() for output in client.outputs):
            self.tokens[output.request_id] += output.new_token_ids
            if output.finish_reason is not None:
                self.endings[output.request_id] = str(output.finish_reason)
                self.last_ending = output

    def drain(self):
        deadline = time.monotonic() + 60
        while self.scheduler.has_requests() or self._in_flight:
            assert time.monotonic() < deadline, "the core never became idle"
            self.step()
        for one in self.workers if self.worker.connector else ():
            one.connector._mover._writer.submit(int).result()

    def run(self, name, *args, **kwargs):
        """Returns how many of the request's tokens were computed."""
        self.add(name, *args, **kwargs)
        self.drain()
        return self.computed(name)

    def computed(self, name):
        return sum(step.num_scheduled_tokens.get(name, 0) for step in self.steps)

    def hit(self, name):
        """How many tokens the request did not have to compute when it first began."""
        news = (new for step in self.steps for new in step.scheduled_new_reqs)
        return next((new.num_computed_tokens for new in news if new.req_id == name), 0)

    def blocks_of(self, name):
        return self.scheduler.kv_cache_manager.get_block_ids(name)[0]

    def holding(self, tokens):
        """The blocks that have any of these tokens, on any rank."""
        wanted = torch.tensor(list(tokens), dtype=torch.float32)
        found = [torch.isin(one.model_runner.kv, wanted).flatten(1).any(1) for one in self.workers]
        return torch.stack(found).any(0).nonzero().flatten().tolist()

    def settle(self):
        """What the heartbeat does to an idle engine."""
        self.scheduler.answer("tick")
        self.drain()
        return self.scheduler.answer("tick")
