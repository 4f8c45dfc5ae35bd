"""Models of other kinds than Llama's, with seeded random weights and the tiny model's tokenizer."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from devcluster.setup.models import tiny_model
from devcluster.setup.tiny import VOCABULARY, WIDTH

SMALL = {
    **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2},
    **{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "initializer_range": 0.2},
}
SETTINGS = {
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "sliding_window": 24, "hidden_act": "gelu_pytorch_tanh"},
    "deepseek_v3": {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 1.0},
        "moe_layer_freq": 1,
        **{"kv_lora_rank": 32, "q_lora_rank": 16, "v_head_dim": 16},
        **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "first_k_dense_replace": 2},
    },
}
SEEING = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}"
    "{% endif %}{% endfor %}"
)


def write(kind, folder):
    import transformers  # slow, so only the worker that needs it pays

    if kind == "llama":
        return tiny_model()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **SETTINGS[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for file in tiny_model().glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def write_draft(folder):
    """An EAGLE head for the tiny model: its first layer, fed mostly with the token alone."""
    shutil.copytree(tiny_model(), folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {
        name.removeprefix("model."): one
        for name, one in load_file(folder / "model.safetensors").items()
        if "embed" in name or ("layers.0." in name and "input_layernorm" not in name)
    }
    weights["fc.weight"] = torch.cat([torch.eye(WIDTH), torch.eye(WIDTH) / 10], dim=1)
    weights["fc.bias"] = torch.zeros(WIDTH)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_seeing(folder):
    """A Qwen2-VL, which makes a token of each 28 by 28 pixels."""
    import transformers  # slow, so only the worker that needs it pays

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": marks})
    tokenizer.chat_template = SEEING
    tokenizer.save_pretrained(folder)
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 10000.0}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = transformers.Qwen2VLConfig(
        text_config=SMALL | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 32,
            "hidden_size": 64,
            "num_heads": 2,
            "in_chans": 3,
        },
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2VLProcessor",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
