"""The models that the tests of kinds of state stand for."""

from tests.conformance.models import STAND_IN, Model

LIVE = "tests/sglang/test_models.py::test_a_hit_from_the_store_gives_the_same_tokens_in_any_group"
IMAGES = "tests/sglang/test_images.py::test_an_image_is_a_hit_in_its_boundary_alone_and_not_stored"

MODELS = [
    Model(
        "GLM-5.3, DeepSeek V3.2",
        "MLA and indexer, in fp8 too, with or without MTP",
        "stand-in",
        test=STAND_IN,
    ),
    Model(
        "Kimi K2.6, DeepSeek V3",
        "MLA",
        "live",
        test=LIVE,
        note="In fp8, or with a draft, only as a stand-in.",
    ),
    Model(
        "Qwen3.5, Qwen3-Next",
        "Linear attention and full, with or without MTP",
        "stand-in",
        test=STAND_IN,
    ),
    Model("Llama 3, Qwen3, Mistral", "Full attention", "live", test=LIVE),
    Model(
        "gpt-oss, Gemma",
        "Window and full",
        "live",
        test=LIVE,
        note="Window layers keep their whole history for Gemma 3 on fa3, Gemma 4, a "
        "pipeline, a standalone draft and some kernels.",
    ),
    Model(
        "Qwen2-VL and others that see",
        "Media embeddings",
        "live",
        test=IMAGES,
        note="A request with media is not stored.",
    ),
    Model("Any with an EAGLE draft", "Draft", "live", test=LIVE),
    Model("Any with data-parallel attention", "A pool for each group", "live", test=LIVE),
    Model(
        "Any in a pipeline",
        "A pool for each stage",
        "live",
        "unused",
        LIVE,
        "Not with a draft or data-parallel attention.",
    ),
    Model(
        "DeepSeek V4, GLM-5-Next, MiniMax M3",
        "Compressed or pooled keys",
        "refused",
        note="They keep state by request, outside the pages.",
    ),
    Model(
        "Embedding and reward models",
        "Full attention, or none",
        "refused",
        note="SGLang takes no salt for them.",
    ),
    Model("Whisper", "Cross-attention", "refused", note="Its pages are not checked."),
]
