"""Writes a Llama so small that a request costs a millisecond: seeded weights, and few tokens.

Left to itself it says random WORDS, each after a space, and never stops. Its log probabilities
depend on every token of the prompt. A grammar, or a `logit_bias` of 100, makes it say other text.
"""

import json
from pathlib import Path

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "one", "two", "three", "sun", "moon", "star"]
ROLES = ["system", "user", "assistant"]
START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content or '' }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY, WIDTH, HEADS, LAYERS = 384, 128, 2, 2
# How a byte-level tokenizer spells a space, a tab, a line feed and a carriage return.
SPACE, BLANKS = "Ġ", "ĠĉĊč"


def write_model(folder: Path, seed: int) -> None:
    vocabulary = _write_tokenizer(folder)
    _write_weights(folder, vocabulary, seed)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "bos_token_id": vocabulary[START],
        "eos_token_id": vocabulary[END],
    }
    (folder / "config.json").write_text(json.dumps(config))


def _write_tokenizer(folder: Path) -> dict[str, int]:
    """A token for each byte, and for each start of a word or a role. Numbers fill the rest."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*(SPACE + word for word in WORDS), *ROLES, *map(str, range(10, 100))]
    merges = {one[: n + 1]: (one[:n], one[n]) for one in pieces for n in range(1, len(one))}
    tokens = [START, END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *merges][:VOCABULARY]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    kept = [pair for token, pair in merges.items() if token in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, kept))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": START,
        "eos_token": END,
        "pad_token": END,
        "model_max_length": 8192,
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return vocabulary


def _write_weights(folder: Path, vocabulary: dict[str, int], seed: int) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    chance = np.random.default_rng(seed)
    embedding = chance.normal(0, 1, (VOCABULARY, WIDTH))
    head = chance.normal(0, 0.15, (VOCABULARY, WIDTH))
    # Llama's head has no bias, so the first dimension carries a constant that stands for one.
    # Blanks come last, or a grammar that allows any number of them would never end.
    embedding[:, 0], head[:, 0] = 16, -4
    head[[vocabulary[SPACE + word] for word in WORDS], 0] = 0
    head[vocabulary[END], 0] = -2.5
    head[[vocabulary[blank] for blank in BLANKS], 0] = -6
    tensors = {"model.embed_tokens": embedding, "model.norm": np.ones(WIDTH), "lm_head": head}
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{norm}"] = np.ones(WIDTH)
        for name in (*(f"self_attn.{one}" for one in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
            # No layer reads the constant or writes to it.
            matrix = tensors[f"{layer}.{name}_proj"] = chance.normal(0, 0.15, (WIDTH, WIDTH))
            matrix[0] = matrix[:, 0] = 0
    weights = {f"{name}.weight": values.astype(np.float32) for name, values in tensors.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
