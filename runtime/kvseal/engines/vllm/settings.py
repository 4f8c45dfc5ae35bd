"""The engine flags and env names that would undo a promise, whatever their value.

The operator asks before it makes a pod, and the launcher asks again inside it. What depends on a
value, or on the model, is judged in `resolved`, once vLLM has worked out its config.
"""

from kvseal.engines import settings

REFUSED_FLAGS: dict[str, str] = {
    "--config": settings.CONFIG_FILE,
    "--model": settings.MEASURED,
    "--served-model-name": settings.SERVED_NAME,
    "--tokenizer": settings.MEASURED,
    "--hf-config-path": settings.MEASURED,
    "--spec-model": settings.MEASURED,
    "--weight-transfer-config": settings.MEASURED,
    "--enable-lora": settings.ADAPTERS,
    "--lora-modules": settings.ADAPTERS,
    "--default-mm-loras": settings.ADAPTERS,
    "--host": settings.SOCKET,
    "--port": settings.SOCKET,
    "--uds": settings.SOCKET,
    "--grpc": settings.SOCKET,
    "--grpc-port": settings.SOCKET,
    "--api-key": settings.SOCKET,
    "--ssl-certfile": settings.SOCKET,
    "--ssl-keyfile": settings.SOCKET,
    "--api-server-count": settings.ONE_SERVER,
    "--headless": settings.ONE_SERVER,
    "--omni": settings.ONE_SERVER,
    "--data-parallel-multi-port-external-lb": settings.ONE_SERVER,
    "--nnodes": settings.ONE_POD,
    "--data-parallel-address": settings.ONE_POD,
    "--scheduler-cls": settings.HOOK,
    "--worker-cls": settings.HOOK,
    "--worker-extension-cls": settings.HOOK,
    "--middleware": settings.HOOK,
    "--kv-transfer-config": settings.UNSEALED,
    "--kv-offloading-size": settings.UNSEALED,
    "--kv-offloading-backend": settings.UNSEALED,
    "--ec-transfer-config": settings.UNSEALED,
    "--kv-events-config": settings.EVENTS,
    "--ec-events-config": "its events publish the hashes of tenants' media",
    "--mm-processor-cache-gb": settings.SHARED,
    "--enable-log-requests": settings.LOGS,
    "--enable-log-outputs": settings.LOGS,
    "--no-enable-prompt-tokens-details": "isolation is checked by the count of cached tokens",
    "--tool-server": settings.TOOLS,
    "--allowed-local-media-path": "it lets a request read the pod's files",
}

REFUSED_ENV: dict[str, str] = {
    "VLLM_SERVER_DEV_MODE": "it opens routes that replace weights and run code in the workers",
    "VLLM_MODEL_REDIRECT_PATH": settings.MEASURED,
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": settings.ADAPTERS,
    "VLLM_API_KEY": settings.SOCKET,
    "VLLM_USE_RUST_FRONTEND": settings.ONE_SERVER,
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "it lets the engine's processes send each other code",
    "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "one tenant could name another's request",
    "VLLM_ENABLE_RESPONSES_API_STORE": settings.SHARED,
    "VLLM_MEDIA_CACHE": settings.SHARED,
    "VLLM_V1_USE_OUTLINES_CACHE": settings.SHARED,
    "VLLM_DEBUG_LOG_API_SERVER_RESPONSE": settings.LOGS,
}

VLLM = settings.EngineType(
    name="vLLM",
    tested_versions=("0.32.0", "0.35.0"),
    refused_flags=REFUSED_FLAGS,
    refused_env=REFUSED_ENV,
    short_flags={
        "-asc": "--api-server-count",
        "-dpa": "--data-parallel-address",
        "-dpm": "--data-parallel-multi-port-external-lb",
        "-n": "--nnodes",
    },
    not_abbreviations={"-dp"},
    harmless_flags={"--gpu-memory-utilization", "--max-num-seqs", "--uvicorn-log-level"},
    harmless_env={"VLLM_LOGGING_LEVEL", "VLLM_CPU_KVCACHE_SPACE"},
)
