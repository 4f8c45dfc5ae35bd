"""The engines and models that the soak runs on."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file, save_file

from devcluster import images
from devcluster.setup.sglang import CPU_ARGS
from devcluster.setup.tiny import write_model
from devcluster.setup.tiny_kinds import tiny_model_of
from tests.support.cluster import QUICK_VLLM

# So few that blocks change hands all the time, and a burst does not fit.
POOL = 40
# Or an engine keeps a kernel for each size of batch, over 100 MiB that would hide a leak.
NO_KERNEL_CACHE = {"name": "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "value": "0"}


@dataclass(frozen=True)
class Setup:
    engine: dict
    write_model: Callable = write_model
    block: int = 32
    tolerance: float = 1e-3
    """Between two log probabilities of one answer: batches of other sizes round differently."""


def _write_hybrid(folder, seed):
    """Mamba and attention layers. Each seed has embeddings, and so state, of its own."""
    for file in tiny_model_of("nemotron_h").iterdir():
        shutil.copyfile(file, folder / file.name)
    weights = load_file(folder / "model.safetensors")
    np.random.default_rng(seed).shuffle(weights["backbone.embeddings.weight"])
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _vllm(block, *args):
    sizes = [f"--block-size={block}", f"--max-model-len={16 * block}"]
    return {
        "image": images.VLLM,
        "args": ["--enforce-eager", *sizes, f"--num-gpu-blocks-override={POOL}", *args],
        "env": [*QUICK_VLLM, NO_KERNEL_CACHE],
    }


SETUPS = {
    "vllm": Setup(_vllm(32, "--dtype=float32")),
    "sglang": Setup(
        {
            "type": "SGLang",
            "image": images.SGLANG,
            "args": [
                *CPU_ARGS,
                *("--page-size=32", "--context-length=512", f"--max-total-tokens={32 * POOL}"),
            ],
            "env": [{"name": "OMP_NUM_THREADS", "value": "1"}, NO_KERNEL_CACHE],
        }
    ),
    # The CPU's kernels for Mamba need bfloat16, which rounds coarsely, and a step of one block.
    "hybrid": Setup(
        _vllm(
            128,
            *("--dtype=bfloat16", "--enable-prefix-caching"),
            *("--max-num-seqs=8", "--max-num-batched-tokens=128"),
        ),
        _write_hybrid,
        block=128,
        tolerance=0.04,
    ),
}
