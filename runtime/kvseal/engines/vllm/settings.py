"""vLLM's settings that would undo a promise, as far as they can be known without vLLM.

The operator asks before it makes a pod. In the pod, the launcher asks again about names, and
`resolved` judges the values and the model, once vLLM has worked out its config.
"""

from kvseal.engines import settings
from kvseal.engines.settings import RefusedValue, by_reason, given, one_of, other_than, over_one

# The others make weights up, or take them from somewhere that is not the model's folder.
LOAD_FORMATS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"),
    *("bitsandbytes", "sharded_state", "runai_streamer", "runai_streamer_sharded"),
}
REPLAY_SSM = "it keeps a layer's last inputs outside the KV pool, where no scrub would reach them"
_RAY = "Ray's workers may run outside this pod; leave it out, and vLLM uses the pod's GPUs"
_DEBUG = "vLLM then logs prompts and outputs"
_UNREAD = f"a hybrid model with layers of its own: {settings.UNCHECKED}"
_SUFFIX = "all tenants would share its tree of outputs"

REFUSED_FLAGS = by_reason({
    settings.CONFIG_FILE: "--config",
    settings.SERVED_NAME: "--served-model-name",
    settings.MEASURED: """
        --model --tokenizer --hf-config-path --weight-transfer-config --model-share-config
    """,
    settings.UNMEASURED_DRAFT: "--spec-model",
    settings.ADAPTERS: "--enable-lora --lora-modules --default-mm-loras",
    settings.SOCKET: """
        --host --port --uds --grpc --grpc-port --api-key --ssl-certfile --ssl-keyfile
    """,
    settings.ONE_SERVER: """
        --api-server-count --headless --omni --data-parallel-multi-port-external-lb
    """,
    settings.ONE_POD: "--data-parallel-address",
    settings.NODES: "--nnodes",
    settings.HOOK: "--scheduler-cls --worker-cls --worker-extension-cls --middleware",
    settings.UNSEALED: """
        --kv-transfer-config --kv-offloading-size --kv-offloading-backend --ec-transfer-config
    """,
    settings.EVENTS: "--kv-events-config",
    "its events publish the hashes of tenants' media": "--ec-events-config",
    settings.SHARED: "--mm-processor-cache-gb",
    settings.LOGS: "--enable-log-requests --enable-log-outputs",
    "isolation is checked by the count of cached tokens": "--no-enable-prompt-tokens-details",
    "it puts requests in an order of its own, so one tenant could starve another": """
        --cache-aware-admission-window --max-num-inflight-kv-loads --max-async-kv-loads-per-step
    """,
    settings.TOOLS: "--tool-server",
    "it lets a request read the pod's files": "--allowed-local-media-path",
})  # fmt: skip

REFUSED_ENV = by_reason({
    "it opens routes that replace weights and run code in the workers": "VLLM_SERVER_DEV_MODE",
    settings.MEASURED: "VLLM_MODEL_REDIRECT_PATH",
    settings.ADAPTERS: "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    settings.SOCKET: "VLLM_API_KEY",
    settings.ONE_SERVER: "VLLM_USE_RUST_FRONTEND",
    "it lets the engine's processes send each other code": "VLLM_ALLOW_INSECURE_SERIALIZATION",
    "one tenant could name another's request": "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION",
    settings.SHARED: "VLLM_ENABLE_RESPONSES_API_STORE VLLM_MEDIA_CACHE VLLM_V1_USE_OUTLINES_CACHE",
    settings.LOGS: "VLLM_DEBUG_LOG_API_SERVER_RESPONSE",
})  # fmt: skip

REFUSED_VALUES = (
    RefusedValue("--load-format", other_than(*LOAD_FORMATS), settings.OTHER_WEIGHTS),
    RefusedValue("--distributed-executor-backend", one_of("ray"), _RAY),
    RefusedValue("--data-parallel-backend", one_of("ray"), _RAY),
    RefusedValue("--enable-elastic-ep", given, "a rank that joined later would not be checked"),
    RefusedValue(
        "--prefix-caching-hash-algo",
        lambda algorithm: not algorithm.startswith("sha256"),
        "a collision is a hit on another tenant's block; use sha256",
    ),
    RefusedValue(
        "--speculative-config.model",
        # It may also name a method, or the measured model's own folder.
        lambda model: "/" in model and not model.startswith("/kvseal/"),
        settings.UNMEASURED_DRAFT,
    ),
    RefusedValue("--speculative-config.method", one_of("suffix"), _SUFFIX),
    RefusedValue("--spec-method", one_of("suffix"), _SUFFIX),
    RefusedValue("--runner", one_of("draft"), "kvseal serves generation and pooling"),
    RefusedValue("--diffusion-config", given, "a diffusion model needs a scheduler of its own"),
    RefusedValue(
        "--aux-output-config.enabled",
        one_of("true"),
        "it keeps each block's outputs outside the KV pool",
    ),
    RefusedValue("--no-disable-cascade-attn", given, "one request's blocks would be read for all"),
    RefusedValue("--use-replayssm", given, REPLAY_SSM),
    RefusedValue("--log-level", one_of("debug"), _DEBUG),
    RefusedValue("--logging-config.log_level", one_of("debug"), _DEBUG),
    RefusedValue("VLLM_LOGGING_LEVEL", one_of("debug"), _DEBUG),
)

REFUSED_WITH_STORE = (
    RefusedValue("--decode-context-parallel-size", over_one, settings.NOT_WITH_STORE),
    RefusedValue("--prefill-context-parallel-size", over_one, settings.NOT_WITH_STORE),
    RefusedValue("--kv-sharing-fast-prefill", given, settings.NOT_WITH_STORE),
)

VLLM = settings.EngineType(
    name="vLLM",
    tested_versions=("0.32.0", "0.35.0", "0.36.0"),
    refused_flags=REFUSED_FLAGS,
    refused_env=REFUSED_ENV,
    refused_values=REFUSED_VALUES,
    refused_with_store=REFUSED_WITH_STORE,
    unserved_models={r"kimi-(k3|linear)": _UNREAD, **settings.ENCODER_DECODERS},
    removed_flags={
        "--task": "use --runner and --convert",
        "--swap-space": "leave it out",
        "--guided-decoding-backend": "use --structured-outputs-config.backend",
    },
    aliases={
        "-asc": "--api-server-count",
        "-dc": "--diffusion-config",
        "-dcp": "--decode-context-parallel-size",
        "-dp": "--data-parallel-size",
        "-dpa": "--data-parallel-address",
        "-dpb": "--data-parallel-backend",
        "-dpm": "--data-parallel-multi-port-external-lb",
        "-n": "--nnodes",
        "-pcp": "--prefill-context-parallel-size",
        "-pp": "--pipeline-parallel-size",
        "-sc": "--speculative-config",
        "-tp": "--tensor-parallel-size",
    },
    gpu_flags=(
        "--tensor-parallel-size",
        "--pipeline-parallel-size",
        "--data-parallel-size",
        "--prefill-context-parallel-size",
    ),
    data_parallel_flags=("--data-parallel-size",),
    harmless_flags={"--gpu-memory-utilization", "--max-num-seqs", "--uvicorn-log-level"},
    harmless_env={"VLLM_LOGGING_LEVEL", "VLLM_CPU_KVCACHE_SPACE"},
)
