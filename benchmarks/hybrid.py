"""The whole product on a model with linear attention, beside stock vLLM."""

import tempfile
from pathlib import Path

from benchmarks import serving
from benchmarks.serving import throughput
from benchmarks.vllm import SETUPS, Servers
from devcluster.setup.models import model_folder
from devcluster.setup.tiny_kinds import random_model

# Qwen3-Next's layers, three linear to one full, at about the size of the other suites' model.
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 16,
    "layer_types": [*["linear_attention"] * 3, "full_attention"] * 4,
    "mlp_only_layers": list(range(15)),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 128,
    "num_attention_heads": 4,
    "initializer_range": 0.02,
}
BLOCK = 384
# The CPU's kernels for these layers need bfloat16, and a step of at most one block.
ARGS = f"--dtype=bfloat16 --enable-prefix-caching --block-size={BLOCK}"
CPU_ARGS = f"--max-num-seqs=8 --max-num-batched-tokens={BLOCK}"


def rows(seconds, device):
    model = random_model("qwen3_next", model_folder(), **SHAPE)
    with tempfile.TemporaryDirectory(prefix="kvseal-") as name:
        folder = Path(name)
        servers = Servers(folder, device, *f"{ARGS} {CPU_ARGS * (device == 'cpu')}".split())
        with (
            serving.driving(folder) as driver,
            servers.sealed(model) as ours,
            servers.stock(model) as stock,
        ):
            for server in (ours, stock):
                server.wait()
            driver.turns(ours, stock, SETUPS[device].new, 0, fewest=1)
            turns = driver.turns(ours, stock, SETUPS[device].new, 90 * seconds)
            yield throughput("throughput, hybrid model", turns, at_least=0.98)
