"""Writes a tiny model for each kind of state beyond full attention, with seeded weights.

It runs in the engine's Python, whose transformers knows these architectures.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from devcluster.setup import tiny
from devcluster.setup.cache import CHECKOUT, Part
from devcluster.setup.engine import engine_prefix
from devcluster.setup.models import tiny_model

WINDOW = 48
SHAPE = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": tiny.WIDTH,
    "intermediate_size": tiny.WIDTH,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    # Wide enough that an answer depends on the start of its prompt.
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
# A draft head for "llama".
EAGLE = "eagle"
# The others go by transformers' `model_type`.
KINDS: dict[str, dict[str, Any]] = {
    "llama": {"num_hidden_layers": 2},
    EAGLE: {"num_hidden_layers": 1},
    "mistral": {"num_hidden_layers": 2, "sliding_window": WINDOW},
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": WINDOW,
        "tie_word_embeddings": True,
    },
    "qwen3_next": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": tiny.WIDTH,
        "shared_expert_intermediate_size": tiny.WIDTH,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M*M-",
        "mamba_num_heads": 4,
        "ssm_state_size": 32,
        "n_groups": 1,
    },
}


def tiny_model_of(kind: str) -> Path:
    return random_model(kind, tiny_model())


def random_model(kind: str, tokenizer_from: Path, **changes: Any) -> Path:
    def build(part: Path) -> None:
        python = engine_prefix() / "bin" / "python3"
        subprocess.run(
            [python, "-m", __name__, kind, shape, part / "model"], check=True, cwd=CHECKOUT
        )
        for file in tokenizer_from.glob("tokenizer*"):
            shutil.copy(file, part / "model")

    shape = json.dumps(SHAPE | KINDS[kind] | changes)
    summary, recipe = f"a {kind} model with random weights", f"{shape} {tokenizer_from}"
    return Part(f"random-{kind}", summary, 0, recipe, build).ensure() / "model"


def _write(kind: str, shape: str, folder: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model("llama" if kind == EAGLE else kind, **json.loads(shape))
    model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a state then fades slowly, and a wrong one shows
            weight.data.fill_(-6)
    weights = model.state_dict()
    if kind == EAGLE:
        weights = {name.removeprefix("model."): weight for name, weight in weights.items()}
        for name in ("lm_head", "norm", "layers.0.input_layernorm"):
            del weights[f"{name}.weight"]
        weights["fc.weight"] = torch.randn(tiny.WIDTH, 2 * tiny.WIDTH) / 10
    model.save_pretrained(folder, state_dict=weights)


if __name__ == "__main__":
    _write(*sys.argv[1:])
