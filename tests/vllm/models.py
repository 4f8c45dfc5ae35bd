"""The cases of the tests of kinds of state, and the models that each stands for."""

from dataclasses import dataclass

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
STAND_INS = {
    *("window", "chunked", "recurrent", "recurrent with checkpoints", "recurrent with a draft"),
    *("indexer with a draft", "scales", "compressed", "stages"),
}
