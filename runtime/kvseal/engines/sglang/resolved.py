"""Judges the settings that SGLang worked out from its flags and its env, and then the model."""

from collections.abc import Iterator
from typing import Any

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.engines.settings import unsupported_by_store
from kvseal.engines.sglang.settings import LOAD_FORMATS

UNCHECKED = "kvseal cannot yet check or scrub"


def check(args: Any, pod: Pod) -> None:
    """Raise ConfigError, naming the setting, if these would undo a promise."""
    for reason in _settings(args):
        raise ConfigError(reason)
    if pod.store_url and args.disable_radix_cache:
        raise unsupported_by_store("--disable-radix-cache")


def check_model(model: Any) -> None:
    if not model.is_generation:
        raise ConfigError("an embedding or reward model is refused: SGLang takes no salt for it")
    if model.is_encoder_decoder:
        raise ConfigError(f"an encoder-decoder model is refused: {UNCHECKED} its cross-attention")


def _settings(args: Any) -> Iterator[str]:
    if args.load_format not in LOAD_FORMATS:
        yield f"--load-format {args.load_format} is refused: it does not load the measured weights"
    if (args.log_level or "").lower() == "debug":
        yield "--log-level debug is refused: SGLang then logs prompts and outputs"
    if args.grammar_backend == "outlines":
        yield "--grammar-backend outlines is refused: all tenants would share its cache"
    # A model can turn some of these on by itself.
    for setting, chosen in {
        "--pipeline-parallel-size": (args.pp_size or 1) > 1,
        "--attention-data-parallel-size": (args.attn_dp_size or 1) > 1,
        "--attention-context-parallel-size": (args.attn_cp_size or 1) > 1,
        "--decode-context-parallel-size": (args.dcp_size or 1) > 1,
        "--speculative-algorithm": args.speculative_algorithm is not None,
        "--dllm-algorithm": args.dllm_algorithm is not None,
        "--enable-unified-memory": args.enable_unified_memory,
    }.items():
        if chosen:
            yield f"{setting} is refused: {UNCHECKED} the state that it keeps"
