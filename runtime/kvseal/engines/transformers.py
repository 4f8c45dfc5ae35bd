"""Hugging Face `generate`, with its KV cache resumed from a sealed cache and saved to it.

Each block is a safetensors file, with `N.keys` and `N.values` for each layer N, from 0.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.utils import ALL_CACHE_NAMES

from kvseal.core.boundary import Boundary
from kvseal.core.encoding import encode
from kvseal.store.cache import SealedCache

__all__ = ["generate"]

# It was renamed during transformers 5.
CACHE_ARGUMENT = "cache" if "cache" in ALL_CACHE_NAMES else "past_key_values"
# These choose the next token, or when to stop. Any other option might change the KV of a token.
DECODING_OPTIONS = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time"),
    *("stop_strings", "stopping_criteria", "eos_token_id", "pad_token_id", "tokenizer"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens"),
    *("sequence_bias", "logits_processor", "prefix_allowed_tokens_fn"),
    *("streamer", "return_dict_in_generate", "output_scores", "output_logits"),
}
# At these values, they ask for what happens anyway.
PLAIN_OPTIONS = {"use_cache": True, "num_beams": 1, "num_return_sequences": 1}
# A model's own defaults can turn these on. Each keeps a cache of another shape.
OTHER_STRATEGIES = (
    *("cache_implementation", "prefill_chunk_size", "prompt_lookup_num_tokens"),
    *("assistant_early_exit", "penalty_alpha", "token_healing"),
)


def generate(
    cache: SealedCache,
    boundary: Boundary,
    model: Any,
    input_ids: torch.Tensor,
    *,
    block_size: int = 64,
    **options: Any,
) -> Any:
    """`model.generate(input_ids, **options)`, skipping the prefix that the boundary has computed.

    If token ids alone do not determine the KV, it warns and runs without the cache.
    """
    if obstacle := _model_obstacle(model) or _request_obstacle(model, input_ids, options):
        warnings.warn(f"kvseal does not cache this call: {obstacle}", stacklevel=2)
        return model.generate(input_ids, **options)
    layout = _layout(model)
    # The model needs at least one token to run on.
    blocks = cache.get_blocks(boundary, input_ids[0, :-1], block_size=block_size, extra=layout)
    resumed = len(blocks)
    past = _join(blocks, model.device)
    del blocks
    output = model.generate(input_ids, **{CACHE_ARGUMENT: past}, **options)
    computed = getattr(output, "sequences", output)[0, : past.get_seq_length()]
    starts = range(resumed * block_size, len(computed) - block_size + 1, block_size)
    fresh = [_block(past, slice(start, start + block_size)) for start in starts]
    cache.put_blocks(boundary, computed, fresh, block_size=block_size, first=resumed, extra=layout)
    return output


def _model_obstacle(model: Any) -> str | None:
    config, defaults = model.config, model.generation_config
    if config.is_encoder_decoder or config.get_text_config() is not config:
        return "the model is not a decoder of text alone"
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    if getattr(model, "_is_stateful", False) or kinds - {DynamicLayer, DynamicSlidingWindowLayer}:
        return "the model keeps state other than keys and values"
    rope = str(getattr(config, "rope_parameters", None))
    if "'dynamic'" in rope or "'longrope'" in rope:
        return "the model's RoPE changes with the length of the prompt"
    if getattr(model, "peft_config", None):
        return "its adapters can be switched; merge them into the weights"
    if model.training:
        return "the model is in training mode"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "the model is spread over several devices"
    several = max(defaults.num_beams or 1, defaults.num_return_sequences or 1) > 1
    other = any(getattr(defaults, name, None) for name in OTHER_STRATEGIES)
    if several or other or defaults.use_cache is False:
        return "the model's generation_config does not decode one sequence with a plain cache"
    return None


def _request_obstacle(model: Any, ids: torch.Tensor, options: Mapping[str, Any]) -> str | None:
    plain = {name for name, value in PLAIN_OPTIONS.items() if options.get(name) == value}
    if unknown := sorted(options.keys() - DECODING_OPTIONS - plain - {"attention_mask"}):
        return f"it has {', '.join(unknown)}"
    if ids.dim() != 2 or len(ids) != 1:
        return "it is not a batch of one prompt"
    mask = options.get("attention_mask")
    if mask is None:
        # Given no mask, generate hides the padding token, unless that also ends a sequence.
        pad = options.get("pad_token_id", model.generation_config.pad_token_id)
        ends = options.get("eos_token_id", model.generation_config.eos_token_id)
        masked = (
            pad is not None and pad in ids and (ends is None or pad not in torch.as_tensor(ends))
        )
    else:
        masked = mask.shape != ids.shape or not mask.all()
    return "some of its tokens are masked" if masked else None


def _layout(model: Any) -> bytes:
    """What the same files can be loaded with, and so what their fingerprint cannot know."""
    device = model.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return encode("transformers/1", str(model.dtype), str(autocast), model.config.to_json_string())


def _block(past: DynamicCache, tokens: slice) -> bytes:
    tensors = {}
    for number, (keys, values, *_) in enumerate(past):
        tensors[f"{number}.keys"] = keys[..., tokens, :].contiguous()
        tensors[f"{number}.values"] = values[..., tokens, :].contiguous()
    return safetensors.torch.save(tensors)


def _join(payloads: list[memoryview], device: torch.device) -> DynamicCache:
    # Given no config, it keeps every token in sliding-window layers too, which blocks need.
    past = DynamicCache()
    blocks = [safetensors.torch.load(bytes(payload)) for payload in payloads]
    for number in range(len(blocks[0]) // 2 if blocks else 0):
        keys, values = (
            torch.cat([block.pop(f"{number}.{name}") for block in blocks], dim=-2).to(device)
            for name in ("keys", "values")
        )
        past.update(keys, values, number)
    return past
