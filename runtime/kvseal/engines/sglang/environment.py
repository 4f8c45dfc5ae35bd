"""The variables and names that SGLang's launcher, API process and schedulers agree on."""

ENV = {
    "SGLANG_HOST_IP": "127.0.0.1",
    # The gate reuses connections, and drops its idle ones long before this.
    "SGLANG_TIMEOUT_KEEP_ALIVE": "600",
    # Its own check is a request with no salt. The self-test takes its place.
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    # The default. Only so can one of its messages carry the policy to the schedulers.
    "SGLANG_USE_PICKLE_IPC": "1",
    # On by default only with CUDA. Without it, a row could be reused while it is being checked.
    "SGLANG_ENABLE_WAR_BARRIER": "1",
    # A request can rule every token out, and the sampler would then raise for the whole batch.
    "SGLANG_SANITIZE_NAN_LOGITS": "1",
    # A second tier of media embeddings, which nothing would zero.
    "SGLANG_VLM_HOST_CACHE_SIZE_MB": "0",
    # A dump would hold every tenant's KV.
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
}
# Where the ranks meet.
RENDEZVOUS = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"
# Our radix cache. Only our own scheduler process registers it.
BACKEND = "kvseal"
