"""The flags that the launcher gives SGLang for some models, and not for others."""

import json

# The ledger keeps a page as it does a block of vLLM's. One a token costs 16 times more.
PAGE_SIZE = "--page-size=16"
# Window layers then keep their whole history, in the main pool.
ONE_POOL = "--disable-hybrid-swa-memory"
STORAGE = {
    "backend_name": "kvseal",
    "module_path": "kvseal.engines.sglang.offload.storage",
    "class_name": "SealedStorage",
    "interface_v1": 1,
    "prefetch_threshold": 1,
}
STORE_ARGS = [
    "--enable-hierarchical-cache",
    "--hicache-host-memory-mode=buffer_only",
    "--hicache-write-policy=write_through",
    "--hicache-storage-prefetch-policy=timeout",
    "--hicache-storage-backend=dynamic",
    f"--hicache-storage-backend-extra-config={json.dumps(STORAGE)}",
]
