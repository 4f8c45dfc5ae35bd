"""What SGLang's pools and model runners hold beside the pages, that carries no KV between steps.

A name that begins with a star is the draft model's too.
"""

from kvseal.engines.settings import by_reason

REVIEWED = by_reason(
    {
        "weights, and what loads, moves or counts them": """
            *runner.model *runner.loader *runner.*_config *.server_args *runner.lora_manager
            *runner.*weight* *runner.eplb_manager *runner.expert_* *runner.kv_cache_configurator
            *runner.ngram_embedding_manager *runner.layer_info *runner.*_group *runner.*_layers
        """,
        "activations, which each step writes before it reads them": """
            *runner.*_runner *runner.graph_shared_output *runner.uocr_greedy_graph
            drafter.cuda_graph_runner* speculator._post_verify_graphs
            speculator._speculative_runtime_hooks speculator.adaptive_controller
        """,
        "the kernels' metadata and workspace, which each step writes before it reads them": """
            *runner.*attn_backend* *runner.capture_*_hooks drafter.*attn_backend
        """,
        "a running request's settings and logits, which the next one's overwrite": """
            *runner.sampler *runner.*sampling_* *runner.watermark
        """,
        "a runner's worker, which holds nothing else of a request's": """
            speculator._target_worker drafter.target_worker drafter.draft_worker
        """,
        "the pages' own memory, and the events of their transfers": """
            *pool._post_capture_owner* *pool.layer_transfer_counter
        """,
        "the host pool's buffers on the device, which it zeroes after each transfer": """
            *pool.hicache_write_back_staging
        """,
    }
)
