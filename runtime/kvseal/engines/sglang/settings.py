"""SGLang's flags and env names that would undo a promise, whatever their value.

What depends on a value, or on the model, is judged in `resolved`.
"""

from kvseal.engines import settings

_FLAGS = {
    settings.CONFIG_FILE: "--config",
    settings.SERVED_NAME: "--served-model-name",
    settings.MEASURED: """
        --model --model-path --tokenizer-path --custom-weight-loader --weight-cache-mode
        --decrypted-config-file --delete-ckpt-after-loading --kt-weight-path
        --checkpoint-engine-wait-weights-before-ready --modelopt-checkpoint-restore-path
        --remote-instance-weight-loader-start-seed-via-transfer-engine
    """,
    settings.ADAPTERS: "--enable-lora --lora-paths",
    settings.SOCKET: """
        --host --port --api-key --admin-api-key --ssl-certfile --ssl-keyfile --enable-ssl-refresh
        --enable-http2 --grpc-mode --grpc-port --sidecar --gated-launch-port --fastapi-root-path
    """,
    settings.ONE_SERVER: "--tokenizer-worker-num --use-ray",
    settings.ONE_POD: """
        --nnodes --node-rank --dist-init-addr --nccl-init-addr --encoder-only --language-only
        --elastic-ep-backend
    """,
    settings.HOOK: "--radix-cache-backend --warmups",
    settings.UNSEALED: """
        --enable-hierarchical-cache --enable-hicache --hicache-storage-backend
        --hicache-storage-backend-extra-config --hicache-host-memory-mode --hicache-write-policy
        --hicache-storage-prefetch-policy --hicache-storage-key-scheme
        --enable-lmcache --enable-flexkv --enable-unified-cache-external-linker --enable-hisparse
        --disaggregation-mode --disaggregation-decode-retraction-backup --enable-pd-role-switch
        --checkpoint-prepare-on-startup
    """,
    settings.EVENTS: "--kv-events-config",
    settings.SHARED: """
        --enable-response-store --enable-session-radix-cache --enable-streaming-session
        --enable-multimodal --enable-mm-global-cache
    """,
    settings.LOGS: """
        --log-requests --crash-dump-folder --export-metrics-to-file
        --debug-tensor-dump-output-folder --debug-tensor-dump-input-file --msprobe-dump-config
        --forward-hooks
    """,
    settings.TOOLS: "--tool-server",
    "it lets a request run its own code in the engine": """
        --enable-custom-logit-processor --trust-request-chat-template
    """,
    "kvseal cannot yet check or scrub the state that it keeps": """
        --speculative-algorithm --dllm-algorithm --enable-unified-memory --enable-memory-saver
        --enable-page-major-kv-layout --enable-kv-cache-sharding --enable-prefill-cp --kv-canary
        --enable-return-routed-experts --enable-return-indexer-topk
    """,
}

SGLANG = settings.EngineType(
    name="SGLang",
    tested_versions=("1.0.1",),
    refused_flags={flag: reason for reason, flags in _FLAGS.items() for flag in flags.split()},
    refused_env={
        "SGLANG_USE_MODELSCOPE": settings.MEASURED,
        "SGLANG_GRPC_PORT": settings.SOCKET,
        "SGLANG_RUST_SERVER": settings.ONE_SERVER,
        "SGLANG_CUDA_COREDUMP": settings.UNSEALED,
        "DUMPER_ENABLE": settings.LOGS,
        "DUMPER_SERVER_PORT": settings.LOGS,
        "EXA_API_KEY": settings.TOOLS,
    },
    harmless_flags={"--mem-fraction-static", "--max-running-requests", "--log-level-http"},
)
