"""Judges the settings that SGLang worked out from its flags and its env, and then the model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvseal.core.errors import ConfigError
from kvseal.engines.launch.launcher import Launch
from kvseal.engines.settings import OTHER_WEIGHTS, UNMEASURED_DRAFT, unsupported_by_store
from kvseal.engines.sglang.settings import LOAD_FORMATS, NGRAMS, PLAIN_WINDOWS, SPECULATION

UNCHECKED = "kvseal cannot yet check or scrub"


def check(args: Any, launch: Launch) -> None:
    """Raise ConfigError, naming the setting, if these would undo a promise."""
    for reason in (*_settings(args), *_draft(args, launch)):
        raise ConfigError(reason)
    # The launcher leaves it unused, by the flags as typed. An entry does not name its stage.
    if args.enable_hierarchical_cache and (args.pp_size or 1) > 1:
        raise unsupported_by_store("a pipeline")


def check_model(model: Any) -> None:
    if not model.is_generation:
        raise ConfigError("an embedding or reward model is refused: SGLang takes no salt for it")
    if model.is_encoder_decoder:
        raise ConfigError(f"an encoder-decoder model is refused: {UNCHECKED} its cross-attention")
    if model.is_hybrid_swa and model.hf_config.architectures[0] not in PLAIN_WINDOWS:
        raise ConfigError(
            f"this model is refused with a pool for its windows: {UNCHECKED} that pool; "
            "add --disable-hybrid-swa-memory"
        )


def _settings(args: Any) -> Iterator[str]:
    if args.load_format not in LOAD_FORMATS:
        yield f"--load-format {args.load_format} is refused: {OTHER_WEIGHTS}"
    if (args.log_level or "").lower() == "debug":
        yield "--log-level debug is refused: SGLang then logs prompts and outputs"
    if args.grammar_backend == "outlines":
        yield "--grammar-backend outlines is refused: all tenants would share its cache"
    if (args.pp_size or 1) > 1 and (args.speculative_algorithm or (args.attn_dp_size or 1) > 1):
        yield f"--pp-size is refused with speculation or data-parallel attention: {UNCHECKED} both"
    if args.nnodes > 1 and max(args.dp_size or 1, args.attn_dp_size or 1) > 1:
        yield "data parallelism, which SGLang chose for this model, is refused on several nodes"
    yield from _speculation(args)
    # A model can turn some of these on by itself.
    for setting, chosen in {
        "--attention-context-parallel-size": (args.attn_cp_size or 1) > 1,
        "--decode-context-parallel-size": (args.dcp_size or 1) > 1,
        "--enable-multi-layer-eagle": args.enable_multi_layer_eagle and args.speculative_algorithm,
        "--mamba-radix-cache-strategy": args.mamba_radix_cache_strategy == "extra_buffer_lazy",
        "--enable-int8-mamba-checkpoint": args.enable_int8_mamba_checkpoint,
        "--dllm-algorithm": args.dllm_algorithm is not None,
        "--enable-unified-memory": args.enable_unified_memory,
    }.items():
        if chosen:
            yield f"{setting} is refused: {UNCHECKED} the state that it keeps"


def _speculation(args: Any) -> Iterator[str]:
    if (algorithm := args.speculative_algorithm) is None:
        return
    if algorithm.lower() not in SPECULATION:
        why = NGRAMS if algorithm.lower() == "ngram" else f"{UNCHECKED} the state that it keeps"
        yield f"--speculative-algorithm {algorithm} is refused: {why}"
    if (form := args.speculative_draft_load_format) and form not in LOAD_FORMATS:
        yield f"--speculative-draft-load-format {form} is refused: {OTHER_WEIGHTS}"


def _draft(args: Any, launch: Launch) -> Iterator[str]:
    if launch.draft and args.speculative_algorithm is None:
        yield "model.draft needs --speculative-algorithm, such as EAGLE3"
    # An MTP layer is among the model's own weights.
    if (path := args.speculative_draft_model_path) and Path(path) not in (
        launch.model_dir,
        launch.draft,
    ):
        yield f"the draft model that SGLang chose is refused: {UNMEASURED_DRAFT}"
