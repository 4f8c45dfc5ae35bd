"""The variables with which vLLM is started."""

ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    # Or an allowed media host could send the engine to any other.
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
    # The gate reuses connections, and drops its idle ones long before this.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600",
    "VLLM_HOST_IP": "127.0.0.1",
}
