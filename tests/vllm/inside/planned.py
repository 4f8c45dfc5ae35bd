"""A core whose cache vLLM itself groups, lays out and allocates, from layers like a real model's.

The "model" fills every byte that a real one would with a hash of the tokens that it depends on, and
answers RIGHT only if all that it reads back is so.
"""

import zlib
from collections import defaultdict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from kvseal.engines.vllm import checkpoints, connector, formats
from tests.vllm.inside import core as rig
from tests.vllm.inside.core import BLOCK, RIGHT, WRONG

DRAFTS = 3
REJECTED = 777
HAS_LAYER_CONFIGS = hasattr(kv, "KVCacheLayerConfig")  # from 0.35 on
DETACHES_CHECKPOINTS = vllm.__version_tuple__ >= (0, 36)


@dataclass(frozen=True)
class Layer:
    spec: dict = field(default_factory=dict)
    """What its spec has beyond the block size and `PLAIN`."""
    mla: bool = False
    window: int = 0
    chunk: int = 0
    recurrent: bool = False
    checkpoints: bool = False
    """Whether its kernel can also write the state from the last block's start."""
    draft: bool = False

    def declared(self, block, drafts):
        """What the layer tells vLLM."""
        if self.recurrent:
            return self._declared_state(block, drafts)
        spec = {"block_size": block, "num_kv_heads": 2, "head_size": 4, "dtype": torch.float16}
        spec |= {"num_kv_heads": 1, "max_tp_shards": 1} if self.mla else {}
        kind, more = "FullAttention", {}
        if self.window:
            kind, more = "SlidingWindow", {"sliding_window": self.window}
        elif self.chunk:
            kind, more = "ChunkedLocalAttention", {"attention_chunk_size": self.chunk}
        if HAS_LAYER_CONFIGS:
            made = (kv.MLAAttentionSpec if self.mla else kv.AttentionSpec)(**spec | self.spec)
            return getattr(managers, f"{kind}Manager").layer_config(made, **more)
        if self.mla:
            kind = "SlidingWindowMLA" if self.window else "MLAAttention"
        return getattr(kv, f"{kind}Spec")(**spec | self.spec, **more)

    def _declared_state(self, block, drafts):
        spec = {"block_size": block, "shapes": ((3, 8), (4, 16)), "page_size_padded": 32 * block}
        spec |= {"dtypes": (torch.float16, torch.float32), **self.spec}
        more = {"num_speculative_blocks": drafts}
        if self.checkpoints:
            more |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
        if HAS_LAYER_CONFIGS:
            made = kv.MambaSpec(**spec)
            return managers.MambaManager.layer_config(made, enable_prefix_caching=True, **more)
        return kv.MambaSpec(**spec, mamba_cache_mode="align", **more)

    def first_read(self, computed):
        if self.chunk:
            return computed // self.chunk * self.chunk
        return max(computed - self.window + 1, 0) if self.window else 0


@dataclass(frozen=True)
class Model:
    layers: tuple[Layer, ...]
    block: int = BLOCK
    layout: str = "LBHNC"
    ranks: int = 1
    stages: int = 1
    method: str = ""
    """Of speculation."""
    blocks_for_one: int = 12
    """Enough for a request of six blocks of tokens."""
    store = True

    @property
    def drafts(self):
        return bool(self.method)

    @property
    def bigrams(self):
        """Whether a hit from the store may end after any block of a draft's."""
        return self.drafts and not any(layer.recurrent for layer in self.layers)


class Runner(rig.Runner):
    def __init__(self, model, layers, cache, settings, shard):
        groups = cache.kv_cache_groups
        super().__init__(1, groups, columns=8 * model.block // 4)
        self.kv_cache_config, self.model_block, self._shard = cache, model.block, shard
        self._drafts = settings.num_speculative_tokens
        layout = settings.cache_config.get_resolved_kv_cache_layout()
        self.tensors = allocate_kv_cache(cache, torch.device("cpu"), layout)
        self.kv_caches = list(self.tensors.values())
        memory = self.kv_caches[0].untyped_storage()
        self.kv = torch.empty(0, dtype=torch.uint8).set_(memory)
        self.compilation_config.static_forward_context = {
            name: _module(tensor) for name, tensor in self.tensors.items()
        }
        self.layers = [
            (pool, name, layers[name], spec, self.tensors[name].view(torch.uint8).numpy())
            for pool, group in enumerate(groups)
            for name, spec in formats._specs_of(group).items()
        ]

    def holds_data(self, block):
        return any(pages[block].any() for *_, pages in self.layers)

    def attend(self, name, tokens, computed, drafts, exports):
        """Whether all that was read was right, and the first tokens of the prompts that made it.

        `tokens` ends with the one after the step's last, which a draft head is given.
        """
        is_right, firsts, kept = True, set(), len(tokens) - 1
        tried = tokens[:kept] + [REJECTED] * drafts
        for pool, layer_name, layer, spec, pages in self.layers:
            table = self.tables[pool, self.rows[name]].numpy()
            seen = [*tokens, *[REJECTED] * drafts] if layer.draft else tried
            values = _values(seen, f"{layer_name} {self._shard}", pages.shape[-1])
            if layer.recurrent:
                read, wanted = self._recur(layer, pages, table, values, computed, kept)
                for _, covered, block in (one for one in exports if one[0] == pool):
                    pages[block] = values[computed + covered - 1]
            else:
                # A compressed layer has one state for every so many tokens.
                step, ahead = spec.tokens_per_state, int(layer.draft)
                at = np.arange(layer.first_read(computed) // step, len(tried) // step)
                blocks, places = table[at // spec.num_states], at % spec.num_states
                wanted, new = values[(at + 1) * step - 1 + ahead, None], (at + 1) * step > computed
                pages[blocks[new], :, places[new]] = wanted[new]
                read = pages[blocks, :, places]
            is_right &= bool((read == wanted).all())
            firsts.update(read[..., :2].copy().view(np.uint16).ravel().tolist())
        return is_right, firsts

    def _recur(self, layer, pages, table, values, computed, kept):
        """Carries the state on to the last token's block. Returns the one that it began with."""
        size, states = self.model_block, pages[:, 0, 0]
        read = states[table[(computed - 1) // size], None].copy()[: bool(computed)]
        last, running = (kept - 1) // size, (len(values) - 1) // size
        in_table = layer.checkpoints and not DETACHES_CHECKPOINTS
        if len(values) > kept:
            states[table[running : running + 1 + self._drafts]] = values[-1]
        elif in_table and computed < last * size and table[last - 1]:
            states[table[last - 1]] = values[last * size - 1]
        states[table[last]] = values[kept - 1]
        return read, values[computed - 1]


def _module(tensor):
    backend = SimpleNamespace(get_name=lambda: "TEST")
    return SimpleNamespace(kv_cache=tensor, get_attn_backend=lambda: backend)


def _values(tokens, salt, width):
    """For each token, so many bytes: the prompt's first token, and a hash of all up to this one."""
    mixed = np.array(tokens, np.uint64) * (np.arange(len(tokens), dtype=np.uint64) * 7919 + 1)
    hashes = (mixed.cumsum() + np.uint64(zlib.crc32(salt.encode()))) * np.uint64(0x9E3779B97F4B)
    words = hashes << np.uint64(16) | np.uint64(tokens[0])
    return words.view(np.uint8).reshape(-1, 8)[:, np.arange(width) % 8]


class Worker(rig.Worker):
    def __init__(self, *args):
        super().__init__(*args)
        self._computed = {}

    def execute_model(self, scheduler_output):
        output, runner, sampled = scheduler_output, self.model_runner, {}
        placed = runner.rows.keys() - output.preempted_req_ids
        # An asynchronous scheduler counts drafts that it does not yet know to be rejected.
        self._computed |= {n: at for n, at in runner.update(output).items() if n not in placed}
        if self.meddle:
            self.meddle(runner)
        if output.total_num_scheduled_tokens:
            runner.prepare_attn()
        for name, count in output.num_scheduled_tokens.items():
            start = self._computed[name]
            drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
            self._computed[name] = end = start + count - drafts
            tokens = (self._prompts[name] + [RIGHT] * end)[: end + 1]
            exports = list(checkpoints.exported(output, name))
            is_right, firsts = runner.attend(name, tokens, start, drafts, exports)
            self.read[name] |= firsts
            if not is_right:
                self.read[name].add(WRONG)
            sampled[name] = [RIGHT] * (end >= self.known[name])
        if self.connector is None:
            return rig.model_output(sampled)
        self.connector.bind_connector_metadata(output.kv_connector_metadata)
        self.connector.start_load_kv(None)
        self.connector.wait_for_save()
        moved = self.connector.get_transfer_results(output.finished_req_ids)
        return rig.model_output(sampled, moved)


class Core(rig.Core):
    def __init__(self, model, *, asynchronous=True, sealed=True, store=False, room=4, **changes):
        """It has blocks for `room` requests."""
        self.model, layers = model, {f"layers.{at}": one for at, one in enumerate(model.layers)}
        self.settings = settings = _settings(model, asynchronous, sealed, store, room, changes)
        cache, by_worker = _plan(model, layers, settings)
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(cache, settings)
        self.scheduler = settings.scheduler_config.get_scheduler_cls()(
            vllm_config=settings,
            kv_cache_config=cache,
            structured_output_manager=StructuredOutputManager(settings),
            block_size=sizes[0],
            hash_block_size=sizes[1],
        )
        lookahead = [settings.num_hash_lookahead_tokens] if HAS_LAYER_CONFIGS else []
        self._hasher = kv_cache_utils.get_request_block_hasher(sizes[1], rig.sha256, *lookahead)
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.tokens, self.endings = defaultdict(list), {}
        self.steps, self._prompts, self._in_flight = [], {}, deque()
        self.depth = settings.max_concurrent_batches
        self._aggregator = KVOutputAggregator(len(by_worker))
        self.workers = []
        for rank, own in enumerate(by_worker):
            shard = 0 if all(layer.mla for layer in model.layers) else rank % model.ranks
            runner = Runner(model, layers, own, settings, shard)
            self.workers.append(Worker(rank, runner, self._prompts))
        self.worker = self.workers[0]
        if store:
            self._connect(settings)
        if sealed:
            self._attach()

    def _connect(self, settings):
        handshakes = {}
        for one in self.workers:
            runner, place = one.model_runner, divmod(one.rank, self.model.ranks)
            cache, context = (
                runner.kv_cache_config,
                runner.compilation_config.static_forward_context,
            )
            settings.compilation_config.static_forward_context = context
            one.connector = connector.SealedConnector(settings, KVConnectorRole.WORKER, cache)
            with mock.patch.object(
                formats, "get_tensor_model_parallel_rank", return_value=place[1]
            ):
                one.connector.register_kv_caches(runner.tensors)
            handshakes[place] = one.connector.get_handshake_metadata()
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshakes)

    def request(self, *args, **kwargs):
        return super().request(*args, hasher=self._hasher, **kwargs)

    def _merged(self, results):
        return self._aggregator.aggregate(results) if self.worker.connector else results[0]

    def _take(self, outputs):
        super()._take(outputs)
        if self.model.method and not self.settings.scheduler_config.async_scheduling:
            names = [one.request_id for one in self.scheduler.running]
            drafts = [[REJECTED] * DRAFTS for _ in names]
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))

    def prompt(self, first, blocks=4, more=5):
        return list(range(first, first + blocks * self.model.block + more))

    def read(self, name):
        """The first tokens of the prompts whose state a request read, and WRONG if any was."""
        return set().union(*(one.read[name] for one in self.workers))

    def holds_data(self):
        """Whether any byte of any rank's pool is not zero."""
        return any(one.model_runner.kv.any() for one in self.workers)

    def moved(self, way):
        """How many blocks of each pool were planned as `loads` or `saves`."""
        counts = [0] * len(self.scheduler.supervisor.pools)
        for step in self.steps:
            for transfer in getattr(step.kv_connector_metadata, way):
                counts[transfer.pool] += len(transfer.blocks)
        return counts


def _settings(model, asynchronous, sealed, store, room, changes):
    own = {
        "scheduler_config__async_scheduling": asynchronous,
        "scheduler_config__max_num_batched_tokens": 2 * model.block,
        "scheduler_config__max_num_scheduled_tokens": 2 * model.block,
        "model_config__max_model_len": 6 * model.block,
        "cache_config__block_size": model.block,
        "cache_config__mamba_block_size": model.block,
        "cache_config__num_gpu_blocks_override": 1 + room * model.blocks_for_one,
        "cache_config__kv_cache_layout": model.layout,
        "parallel_config__tensor_parallel_size": model.ranks,
        "parallel_config__pipeline_parallel_size": model.stages,
        "parallel_config__world_size": model.ranks * model.stages,
    }
    own |= {} if sealed else {"scheduler_config__scheduler_cls": None}
    own |= {} if HAS_LAYER_CONFIGS else {"cache_config__mamba_cache_mode": "align"}
    flags = ("--spec-method=ngram", f"--spec-tokens={DRAFTS}") if model.method else ()
    settings = rig.config(store, flags, **own | changes)
    if model.method:
        # By its flags, vLLM would start a process to look into the draft's code.
        settings.speculative_config.method = model.method
        settings.speculative_config.draft_model_config = settings.model_config
        if HAS_LAYER_CONFIGS:
            settings.num_hash_lookahead_tokens = settings._resolve_num_hash_lookahead_tokens()
    return settings


def _plan(model, layers, settings):
    """The scheduler's config of the cache and each worker's, as a core works them out."""
    drafts, core = settings.num_speculative_tokens, mock.MagicMock()
    declared = [
        {name: layers[name].declared(model.block, drafts) for name in stage.tolist()}
        for stage in np.array_split(list(layers), model.stages)
        for _ in range(model.ranks)
    ]
    executor = core.model_executor
    executor.get_kv_cache_layer_configs.return_value = declared
    executor.get_kv_cache_specs.return_value = declared
    executor.determine_available_memory.return_value = [1] * len(declared)
    cache = EngineCore._initialize_kv_caches(core, settings)
    return cache, executor.initialize_from_config.call_args.args[0]
