"""The layers of each kind of model, made small."""

from dataclasses import replace

import torch
from vllm.v1.kv_cache_interface import KVQuantMode

from tests.vllm.inside.core import BLOCK
from tests.vllm.inside.planned import Layer, Model

FULL, WINDOW, STATE, MLA = Layer(), Layer(window=48), Layer(recurrent=True), Layer(mla=True)
INDEXER = Layer({"head_size": 12, "dtype": torch.uint8}, mla=True)
FP8 = {"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TOKEN_HEAD}
# As vLLM's back end has it: after each head's key and value come their scales.
SCALED = Layer(FP8 | {"state_content_bytes": 2 * 4 + 2 * 4})


def v4(window=0, **spec):
    """DeepSeek V4's blocks and windows, with narrower heads."""
    return Layer({"dtype": torch.uint8, "alignment": 576, **spec}, mla=True, window=window)


COMPRESSED = (
    *(v4(head_size=24, tokens_per_state=ratio) for ratio in (4, 128)),
    v4(head_size=12, tokens_per_state=4),  # the indexer
    *[v4(128, head_size=24, block_size=64)] * 2,
    v4(8, head_size=32, block_size=4, dtype=torch.float32),  # the compressors' states
    v4(128, head_size=16, block_size=8, dtype=torch.float32),
)
KINDS = {
    "window": Model((WINDOW, FULL)),
    "chunked": Model((Layer(chunk=3 * BLOCK), FULL)),
    "recurrent": Model((STATE, STATE, FULL), ranks=2),
    "recurrent with checkpoints": Model((Layer(recurrent=True, checkpoints=True), FULL)),
    "recurrent with a draft": Model(
        (STATE, STATE, FULL, Layer(draft=True)), method="eagle", blocks_for_one=14
    ),
    "indexer with a draft": Model(
        (MLA, INDEXER, replace(MLA, draft=True)), ranks=2, method="eagle", blocks_for_one=7
    ),
    "scales": Model((SCALED, SCALED), layout="LBNHC", blocks_for_one=6),
    "compressed": Model(COMPRESSED, 256, "BLHNC", ranks=2, blocks_for_one=500),
    "stages": Model((STATE, STATE, STATE, FULL), stages=2, blocks_for_one=20),
}
