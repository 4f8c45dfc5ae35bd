"""SGLang's settings that would undo a promise, as far as they can be known without SGLang.

The operator asks before it makes a pod. In the pod, the launcher asks again about names, and
`resolved` judges the values and the model, once SGLang has worked out its settings.
"""

from kvseal.engines import settings
from kvseal.engines.settings import RefusedValue, by_reason, given, one_of, other_than, over_one

# The others make weights up, or take them from somewhere that is not the model's folder.
LOAD_FORMATS = {
    *("auto", "safetensors", "fastsafetensors", "instanttensor", "pt", "mistral", "layered"),
    *("bitsandbytes", "sharded_state", "runai_streamer"),
}

# Each has one draft model, whose KV goes by the model's own pages.
SPECULATION = ("eagle", "eagle3", "nextn", "standalone")
# Their window layers read the window and nothing else, so they may have a pool of their own.
PLAIN_WINDOWS = {
    *("GptOssForCausalLM", "Gemma2ForCausalLM"),
    *("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
}
# These read a window through the mapping that kvseal checks. torch_native, for one, reads that
# pool by the main pool's slots, which are other requests' there.
WINDOW_KERNELS = {"triton", "fa3", "fa4", "trtllm_mha"}
NGRAMS = "it drafts from one store of every tenant's text, so its speed would give that away"

REFUSED_FLAGS = by_reason({
    settings.CONFIG_FILE: "--config",
    settings.SERVED_NAME: "--served-model-name",
    settings.MEASURED: """
        --model --model-path --tokenizer-path --custom-weight-loader --weight-cache-mode
        --decrypted-config-file --delete-ckpt-after-loading --kt-weight-path
        --checkpoint-engine-wait-weights-before-ready --modelopt-checkpoint-restore-path
        --remote-instance-weight-loader-start-seed-via-transfer-engine
    """,
    settings.UNMEASURED_DRAFT: """
        --speculative-draft-model-path --decrypted-draft-config-file
    """,
    settings.ADAPTERS: "--enable-lora --lora-paths",
    settings.SOCKET: """
        --host --port --api-key --admin-api-key --ssl-certfile --ssl-keyfile --enable-ssl-refresh
        --enable-http2 --grpc-mode --grpc-port --sidecar --gated-launch-port --fastapi-root-path
    """,
    settings.ONE_SERVER: "--tokenizer-worker-num --use-ray",
    settings.NODES: "--nnodes --node-rank --dist-init-addr --nccl-init-addr",
    settings.ONE_POD: "--encoder-only --language-only --elastic-ep-backend --decoupled-spec-role",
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
        --enable-mm-global-cache --enable-prefix-mm-cache --trust-mm-content-hashes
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
    settings.UNCHECKED: """
        --enable-multi-layer-eagle --dllm-algorithm --enable-unified-memory --enable-memory-saver
        --enable-page-major-kv-layout --enable-kv-cache-sharding --enable-prefill-cp --kv-canary
        --enable-int8-mamba-checkpoint --enable-linear-replayssm --enable-linear-replayssm-spec
        --enable-return-routed-experts --enable-return-indexer-topk
    """,
})  # fmt: skip

REFUSED_ENV = by_reason({
    settings.MEASURED: "SGLANG_USE_MODELSCOPE",
    settings.SOCKET: "SGLANG_GRPC_PORT",
    settings.ONE_SERVER: "SGLANG_RUST_SERVER",
    settings.UNSEALED: "SGLANG_CUDA_COREDUMP",
    settings.UNCHECKED: "SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT",
    settings.LOGS: "DUMPER_ENABLE DUMPER_SERVER_PORT",
    settings.TOOLS: "EXA_API_KEY",
})  # fmt: skip

REFUSED_VALUES = (
    RefusedValue("--load-format", other_than(*LOAD_FORMATS), settings.OTHER_WEIGHTS),
    RefusedValue(
        "--speculative-draft-load-format", other_than(*LOAD_FORMATS), settings.OTHER_WEIGHTS
    ),
    RefusedValue("--speculative-algorithm", one_of("ngram"), NGRAMS),
    RefusedValue("--speculative-algorithm", other_than("ngram", *SPECULATION), settings.UNCHECKED),
    RefusedValue(
        "--mamba-radix-cache-strategy", other_than("auto", "extra_buffer"), settings.UNCHECKED
    ),
    RefusedValue("--log-level", one_of("debug"), "SGLang then logs prompts and outputs"),
    RefusedValue("--grammar-backend", one_of("outlines"), "all tenants would share its cache"),
    RefusedValue("--is-embedding", given, "SGLang takes no salt for an embedding model"),
    RefusedValue("--attn-cp-size", over_one, settings.UNCHECKED),
    RefusedValue("--dcp-size", over_one, settings.UNCHECKED),
)

SGLANG = settings.EngineType(
    name="SGLang",
    tested_versions=("1.0.1",),
    refused_flags=REFUSED_FLAGS,
    refused_env=REFUSED_ENV,
    refused_values=REFUSED_VALUES,
    refused_with_store=(),
    unserved_models={
        **settings.ENCODER_DECODERS,
        r"deepseek-v4": f"a model with compressed attention: {settings.UNCHECKED}",
    },
    removed_flags={
        "--disable-cuda-graph": "use --disable-decode-cuda-graph and --disable-prefill-cuda-graph",
        "--enable-dp-attention": "use --attn-dp-size N in place of it and of --dp-size N",
        "--enable-flashinfer-allreduce-fusion": "use --flashinfer-allreduce-fusion-backend=auto",
        "--disable-fast-image-processor": "leave it out",
        "--disable-outlines-disk-cache": "leave it out",
        "--show-time-cost": "leave it out",
    },
    aliases={
        "--attention-context-parallel-size": "--attn-cp-size",
        "--data-parallel-size": "--dp-size",
        "--decode-context-parallel-size": "--dcp-size",
        "--pipeline-parallel-size": "--pp-size",
        "--speculative-draft-model": "--speculative-draft-model-path",
        "--tensor-parallel-size": "--tp-size",
    },
    gpu_flags=("--tp-size", "--pp-size", "--dp-size"),
    data_parallel_flags=("--dp-size", "--attn-dp-size"),
    harmless_flags={"--mem-fraction-static", "--max-running-requests", "--log-level-http"},
)
