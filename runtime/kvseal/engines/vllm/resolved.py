"""Judges the config that vLLM worked out from its flags, its env and the model."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.engines.launch import adapters, draft, nodes
from kvseal.engines.settings import NODES, OTHER_WEIGHTS, UNMEASURED_DRAFT, unsupported_by_store
from kvseal.engines.vllm.settings import LOAD_FORMATS, REPLAY_SSM
from kvseal.provenance import files

# vLLM tells an independent data-parallel rank that it is the only one, so the server notes it here.
DATA_PARALLEL_RANKS = "KVSEAL_DATA_PARALLEL_RANKS"
WORKER = "kvseal.engines.vllm.worker.Extension"
SCHEDULER = "kvseal.engines.vllm.scheduler.build"
CONNECTOR = {
    "kv_connector": "SealedConnector",
    "kv_connector_module_path": "kvseal.engines.vllm.connector",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
}


def check(config: Any, pod: Pod) -> None:
    """Raise ConfigError, naming the setting, if this VllmConfig would undo a promise."""
    check_model(config.model_config)
    checks = _hooks(config, pod), _provenance(config), _isolation(config), _state(config)
    for reason in itertools.chain(*checks):
        raise ConfigError(reason)
    is_used = config.kv_transfer_config and not why_store_is_unused(config)
    for setting in _beyond_the_connector(config) if is_used else ():
        raise unsupported_by_store(setting)


def check_model(model: Any) -> None:
    """The same for a ModelConfig alone, which can be made where there is no GPU."""
    if (runner := model.runner_type) not in ("generate", "pooling"):
        raise ConfigError(f"--runner {runner} is refused: kvseal serves generation and pooling")
    if model.is_encoder_decoder:
        raise ConfigError(
            "an encoder-decoder model is refused: kvseal cannot yet check its cross-attention"
        )


def without_unused_store(config: Any) -> Any:
    """The config, less the connector if the model has no use for one."""
    if why_store_is_unused(config):
        config.kv_transfer_config = None
    return config


def why_store_is_unused(config: Any) -> str | None:
    """Why this model can have no hit from a store, if it can have none."""
    if config.model_config.runner_type == "pooling":
        return "this is a pooling model"
    if not config.cache_config.enable_prefix_caching:
        return "prefix caching is off, by a flag or because vLLM has none for this model"
    return None


def _hooks(config: Any, pod: Pod) -> Iterator[str]:
    if config.scheduler_config.scheduler_cls != SCHEDULER:
        yield "--scheduler-cls is not kvseal's, so nothing would enforce boundaries"
    if config.parallel_config.worker_extension_cls != WORKER:
        yield "--worker-extension-cls is not kvseal's, so nothing would zero or check blocks"
    transfer = config.kv_transfer_config
    connector = transfer and {name: getattr(transfer, name) for name in CONNECTOR}
    is_left_out = connector is None and why_store_is_unused(config)
    if connector != (CONNECTOR if pod.store_url else None) and not is_left_out:
        yield "--kv-transfer-config is not kvseal's, so state could leave the engine unsealed"
    if config.diffusion_config is not None:
        yield "a diffusion model is refused: it needs a scheduler of its own"


def _provenance(config: Any) -> Iterator[str]:
    model, parallel = config.model_config, config.parallel_config
    if model.tokenizer != model.model:
        yield "--tokenizer is not the measured model's"
    if (load_format := config.load_config.load_format) not in LOAD_FORMATS:
        yield f"--load-format {load_format} is refused: it does not load the measured weights"
    if getattr(config, "model_share_config", None):  # from 0.36 on
        yield "--model-share-config is refused: it copies weights from other engines, unmeasured"
    if config.lora_config is not None and not adapters.stamped():
        yield "--enable-lora is refused: this revision has no measured adapter"
    if config.speculative_config and config.speculative_config.draft_model_config:
        yield from _draft_provenance(config.speculative_config, model)
    several = nodes.from_env()
    if parallel.nnodes != (several.count if several else 1):
        yield f"--nnodes is refused: {NODES}"
    if parallel.data_parallel_size_local < parallel.data_parallel_size:
        yield "remote data-parallel ranks are refused: they would answer to no gate"
    if "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend):
        yield "the ray back end is refused: its workers may run outside this pod"


def _draft_provenance(speculation: Any, model: Any) -> Iterator[str]:
    config, loading = speculation.draft_model_config, speculation.draft_load_config
    # A draft head may be among the model's own weights, or in a folder beside them.
    path = Path(config.model)
    is_inside = path.is_relative_to(model.model) and files.matters(
        str(path.relative_to(model.model) / "config.json")
    )
    if path != draft.folder() and not is_inside:
        yield f"--speculative-config is refused with this draft model: {UNMEASURED_DRAFT}"
    if config.tokenizer != model.tokenizer:
        yield "--speculative-config is refused with a draft's own tokenizer, which is not measured"
    if loading and loading.load_format not in LOAD_FORMATS:
        yield f"the draft's load format {loading.load_format} is refused: {OTHER_WEIGHTS}"


def _isolation(config: Any) -> Iterator[str]:
    if not (algorithm := config.cache_config.prefix_caching_hash_algo).startswith("sha256"):
        yield (
            f"--prefix-caching-hash-algo {algorithm} is refused: a collision is a hit on another "
            "tenant's block; use sha256"
        )
    if config.speculative_config and config.speculative_config.method == "suffix":
        yield "--speculative-config is refused with suffix decoding, which all tenants would share"
    if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
        yield "--kv-events-config is refused: its events publish salts and token ids"
    if config.ec_transfer_config is not None:
        yield "--ec-transfer-config is refused: state would leave the engine unsealed"
    media = config.model_config.multimodal_config
    if media and media.mm_processor_cache_gb:
        yield "--mm-processor-cache-gb is refused: all tenants would share that cache"
    if config.ec_manager_config.get_encoder_cache_manager_obj() is not None:
        yield "--ec-manager-config is refused: kvseal could not empty another encoder cache"
    if config.aux_output_config.enabled:
        yield "--aux-output-config is refused: it keeps each block's outputs outside the KV pool"
    if config.parallel_config.enable_elastic_ep:
        yield "--enable-elastic-ep is refused: a rank that joined later would not be checked"
    if _cascades(config.model_config):
        yield "--no-disable-cascade-attn is refused: one request's blocks would be read for all"
    if logging.getLogger("vllm").isEnabledFor(logging.DEBUG):
        yield "the log level DEBUG is refused: vLLM then logs prompts and outputs"


def _state(config: Any) -> Iterator[str]:
    if config.cache_config.use_replayssm:
        yield f"--use-replayssm is refused: {REPLAY_SSM}"
    speculation = config.speculative_config
    if speculation and speculation.method == "mtp" and speculation.use_multi_module_mtp():
        yield (
            "speculation with more than one MTP module is refused: it keeps each request's last "
            "hidden states outside the KV pool; use --spec-tokens=1"
        )
    model, stages = config.model_config, config.parallel_config.pipeline_parallel_size
    if (model.is_hybrid or model.is_attention_free) and speculation and stages > 1:
        yield (
            "--speculative-config with --pipeline-parallel-size is refused for Mamba or linear "
            "attention: a stage then moves a state some steps after its table was checked"
        )


def _cascades(model: Any) -> bool:
    """Cascade attention is gone after 0.32. If its switch is renamed, that stops the start."""
    return any("cascade" in name for name in vars(model)) and not model.disable_cascade_attn


def _beyond_the_connector(config: Any) -> Iterator[str]:
    parallel = config.parallel_config
    for setting, chosen in {
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
    }.items():
        if chosen:
            yield setting
