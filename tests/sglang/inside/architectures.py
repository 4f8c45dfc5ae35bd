"""Real architectures, made small, so that SGLang builds the pools that it would for each."""

import importlib
from dataclasses import dataclass
from unittest import mock

import torch

from kvseal.engines.sglang.flags import ONE_POOL
from tests.sglang.inside.core import MODEL, VOCABULARY

# On a CPU, SGLang has no other kind for MLA.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 1.0}
SMALL = {"vocab_size": VOCABULARY, "max_position_embeddings": 1 << 14, "intermediate_size": 2}
MLA = SMALL | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    **{"num_hidden_layers": 3, "first_k_dense_replace": 3, "hidden_size": 16},
    **{"num_attention_heads": 1, "num_key_value_heads": 1, "num_nextn_predict_layers": 1},
    **{"kv_lora_rank": 512, "q_lora_rank": 8, "qk_rope_head_dim": 64, "qk_nope_head_dim": 8},
    **{"rope_parameters": YARN, "moe_layer_freq": 1, "scoring_func": "sigmoid"},
    **{"v_head_dim": 8, "n_routed_experts": 2, "num_experts_per_tok": 1, "n_shared_experts": 1},
    **{"moe_intermediate_size": 2, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc"},
}
GLM = MLA | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    **{"index_head_dim": 128, "index_n_heads": 1, "index_topk": 2048},
    # The second has no index of its own.
    "indexer_types": ["full", "shared", "full"],
}
EAGLE = MODEL | {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
EAGLE |= {"hidden_size": MLA["hidden_size"]}

QWEN = SMALL | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    **{"num_hidden_layers": 4, "full_attention_interval": 2, "hidden_size": 16, "head_dim": 16},
    **{"num_attention_heads": 1, "num_key_value_heads": 1, "mtp_num_hidden_layers": 1},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 1},
}
GEMMA = SMALL | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "layer_types": ["sliding_attention", "full_attention"],
    **{"num_hidden_layers": 2, "hidden_size": 16, "head_dim": 16, "sliding_window": 24},
    "hidden_act": "gelu_pytorch_tanh",
    **{"num_attention_heads": 1, "num_key_value_heads": 1},
}
# SGLang's modules for them.
MODULES = {
    "deepseek_v3": ("deepseek_v2", "llama_eagle"),
    "glm_moe_dsa": ("glm4_moe",),
    "qwen3_5_text": ("qwen3_5_text", "qwen3_5_mtp"),
    "gemma3_text": ("gemma3_causal", "llama_eagle"),
}

HYBRID = (
    *("--max-mamba-cache-size=20", "--mamba-track-interval=64"),
    "--hicache-mem-layout=page_first_direct",
)
FP8 = "--kv-cache-dtype=fp8_e4m3"
# As in GLM-5.3's recipe for low latency.
DRAFTING = (
    *("--speculative-algorithm=EAGLE", "--speculative-num-steps=5"),
    *("--speculative-eagle-topk=1", "--speculative-num-draft-tokens=6"),
)
TREE = ("--speculative-num-steps=3", "--speculative-eagle-topk=2")
# As in its recipe for throughput. The tests' core is the first group, and the other is kept busy.
TWO_GROUPS = (
    "--tp-size=2",
    "--attn-dp-size=2",
    "--chunked-prefill-size=256",
    "--max-running-requests=16",
)


@dataclass(frozen=True, eq=False)
class Architecture:
    config: dict
    args: tuple[str, ...] = ()
    draft: dict | None = None
    store: bool = True
    grain: int = 64
    """The tokens of the shortest hit."""

    @property
    def recurs(self):
        return self.config is QWEN

    @property
    def bigrams(self):
        """Whether SGLang's tree knows that a draft's KV depends on the next token."""
        return self.drafts and not self.recurs

    @property
    def has_window_pool(self):
        return self.config is GEMMA and ONE_POOL not in self.args

    @property
    def has_other_ids(self):
        return self.recurs or self.has_window_pool

    @property
    def overlaps(self):
        return "--disable-overlap-schedule" not in self.args

    @property
    def drafts(self):
        return DRAFTING[0] in self.args

    def register(self):
        """The tests' SGLang imports no model but Llama by itself."""
        from sglang.srt.arg_groups import mamba_hook
        from sglang.srt.model_executor.model_runner_components import attention_backend_setup
        from sglang.srt.models.registry import ModelRegistry

        # The stand-in takes the place of linear attention too, whose kernels this build lacks.
        attention_backend_setup.attn_backend_wrapper = lambda _, backend: backend
        mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
        for name in MODULES[self.config["model_type"]]:
            with mock.patch.object(torch.ops, "sgl_kernel", create=True):
                classes = importlib.import_module(f"sglang.srt.models.{name}").EntryClass
            for one in classes if isinstance(classes, list) else [classes]:
                ModelRegistry.models[one.__name__] = one


ARCHITECTURES = {
    "GLM-5.3, MTP": Architecture(GLM, (FP8, *DRAFTING)),
    "GLM-5.3": Architecture(GLM, (FP8,)),
    "GLM-5.3, MTP, no store, no overlap": Architecture(
        GLM, (*DRAFTING, "--disable-overlap-schedule"), store=False
    ),
    "MLA": Architecture(MLA, (FP8,), grain=16),
    "MLA, EAGLE": Architecture(MLA, (*DRAFTING, "--enable-mixed-chunk"), EAGLE, grain=16),
    "Qwen3.5, MTP": Architecture(QWEN, (*HYBRID, *DRAFTING)),
    "Qwen3.5": Architecture(QWEN, (*HYBRID, "--enable-mixed-chunk")),
    "Qwen3.5, every checkpoint, no overlap": Architecture(
        QWEN, (*HYBRID, "--hybrid-cache-checkpoints-level=3", "--disable-overlap-schedule")
    ),
    "Gemma": Architecture(GEMMA, grain=16),
    "Gemma, EAGLE": Architecture(GEMMA, (*DRAFTING, "--enable-mixed-chunk"), EAGLE, grain=16),
    "Gemma, no store, no overlap": Architecture(
        GEMMA, ("--disable-overlap-schedule",), store=False, grain=16
    ),
    "Gemma, one pool": Architecture(GEMMA, (ONE_POOL,), grain=16),
    "GLM-5.3, data-parallel": Architecture(GLM, (FP8, *TWO_GROUPS)),
    "GLM-5.3, data-parallel, MTP": Architecture(GLM, (FP8, *TWO_GROUPS, *DRAFTING)),
    "Gemma, a tree": Architecture(GEMMA, (*DRAFTING, *TREE), EAGLE, grain=16),
    "Qwen3.5, a tree": Architecture(QWEN, (*HYBRID, *DRAFTING, *TREE)),
}
