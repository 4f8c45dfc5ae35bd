"""The cases of the tests of kinds of state, and the models that each stands for."""

from dataclasses import dataclass

from tests.conformance.models import STAND_IN, Model

POOL = 40


@dataclass(frozen=True)
class Live:
    model_type: str
    groups: tuple[str, ...]
    block: int = 32
    flags: str = ""
    store: bool = True
    draft: str | None = None
    ranks: int = 1

    @property
    def args(self):
        sizes = [f"--block-size={self.block}", f"--max-model-len={6 * self.block}"]
        return [*sizes, f"--num-gpu-blocks-override={POOL}", *self.flags.split()]


WINDOW, FULL, STATE = "SlidingWindowSpec", "FullAttentionSpec", "MambaSpec"
# The CPU's kernels for recurrent layers need these.
RECURRENT = "--dtype=bfloat16 --enable-prefix-caching --max-num-seqs=4 --max-num-batched-tokens="
# The CPU build has stages only when it compiles.
STAGES = '-pp=2 --no-enforce-eager --compilation-config={"mode":2,"backend":"eager"}'
LIVE = {
    "windows": Live("mistral", (WINDOW,), store=False),
    "windows and full": Live("gemma3_text", (WINDOW, WINDOW, FULL)),
    "linear attention": Live("qwen3_next", (STATE, STATE, FULL), 256, f"{RECURRENT}256"),
    "mamba": Live("nemotron_h", (STATE, STATE, FULL), 128, f"{RECURRENT}128"),
    "mamba, no store": Live("nemotron_h", (STATE, STATE, FULL), 128, f"{RECURRENT}128", False),
    "eagle": Live("llama", (FULL,), flags="--spec-method=eagle --spec-tokens=3", draft="eagle"),
    "stages": Live("llama", (FULL,), flags=STAGES, ranks=2),
}
# inside/architectures.py has their layers.
STAND_INS = {
    *("window", "chunked", "recurrent", "recurrent with checkpoints", "recurrent with a draft"),
    *("indexer with a draft", "scales", "compressed", "stages"),
}


def live(names, state, case, note=""):
    assert LIVE[case].store
    test = "tests/vllm/test_kinds.py::test_a_hit_from_the_store_gives_what_computing_afresh_gives"
    return Model(names, state, "live", test=f"{test}[{case}]", note=note)


def stand_in(names, state, case, note=""):
    assert case in STAND_INS
    return Model(names, state, "stand-in", test=f"{STAND_IN}[{case}]", note=note)


def refused(names, state, why):
    return Model(names, state, "refused", note=why)


MODELS = [
    live(
        "Llama 3, Qwen3, Qwen3-VL, Mistral",
        "Full attention",
        "stages",
        "A request with media is not stored.",
    ),
    live("gpt-oss, Gemma 3", "Window and full", "windows and full"),
    stand_in("Llama 4", "Chunked and full", "chunked"),
    live("Qwen3.5, Qwen3-Next", "Linear attention and full", "linear attention"),
    live("Nemotron 3, Nemotron-H", "Mamba and full", "mamba"),
    stand_in(
        "Qwen3.5 with MTP",
        "Linear attention, full and a draft",
        "recurrent with a draft",
        "Not with pipeline parallelism.",
    ),
    live("Any with an EAGLE draft", "Draft", "eagle"),
    stand_in(
        "GLM-5.2, DeepSeek V3 and V3.2, Kimi K2.6",
        "MLA, with any indexer and draft",
        "indexer with a draft",
    ),
    stand_in("DeepSeek V4", "Compressed MLA, indexer and windows", "compressed"),
    stand_in("Any with an fp8 cache", "Scales", "scales"),
    Model(
        "Embedding, scoring and classifying models",
        "Full attention, or none",
        "live",
        "unused",
        "tests/vllm/test_pooling.py::test_the_store_is_left_unused_and_status_says_why",
    ),
    refused(
        "DeepSeek V4.1, GLM-5-Next",
        "A ring for each request",
        "Its block has no place among the prompt's.",
    ),
    refused(
        "Kimi K3, Kimi Linear, Zaya",
        "Recurrent layers of their own",
        "They are not known to keep all their state in the pool.",
    ),
    refused("Whisper", "Cross-attention", "Its blocks are not checked."),
]
