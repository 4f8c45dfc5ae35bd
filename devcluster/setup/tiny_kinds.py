"""Writes a tiny model for each kind of state beyond full attention, with seeded weights.

It runs in the engine's Python, whose transformers knows these architectures.
"""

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
# By transformers' `model_type`.
KINDS: dict[str, dict[str, Any]] = {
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
    def build(part: Path) -> None:
        command = [engine_prefix() / "bin" / "python3", "-m", __name__, kind, part / "model"]
        subprocess.run(command, check=True, cwd=CHECKOUT)
        for file in tiny_model().glob("tokenizer*"):
            shutil.copy(file, part / "model")

    recipe = f"{SHAPE} {KINDS[kind]} {tiny_model()}"
    return Part(f"tiny-{kind}", f"a tiny {kind} model", 0, recipe, build).ensure() / "model"


def _write(kind: str, folder: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SHAPE | KINDS[kind])
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a state then fades slowly, and a wrong one shows
            weight.data.fill_(-6)
    model.save_pretrained(folder)


if __name__ == "__main__":
    _write(*sys.argv[1:])
