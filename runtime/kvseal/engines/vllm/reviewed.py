"""What vLLM's model runners hold, outside the pools, that carries no KV from step to step."""

from kvseal.engines.settings import by_reason

REVIEWED = by_reason(
    {
        "weights, and settings that refer to them. Each layer's `kv_cache` is judged apart": """
            runner.model runner._moe_model runner.*_config runner.lora_* runner.eplb*
            runner.jit_warmup_registry runner.mm_registry runner.mm_budget
        """,
        "activations, which each step writes before it reads them": """
            runner.input_buffers runner.inputs_embeds runner.intermediate_tensors runner.pp_handler
            runner.execute_model_state runner.model_state runner.*cudagraph* runner.ubatch_runner
            runner.fast_prefill runner.pcp_manager runner.batch_sharder
        """,
        "the kernels' metadata, which each step writes anew, and what `workspaces` zeroes": """
            runner.attn_groups runner._mamba_bufs
        """,
        "a running request's settings, logits and outputs, which the next one's overwrite": """
            runner.req_states runner.requests runner.input_batch runner.*sampler runner._draft_*
            runner.prompt_logprobs_worker runner.structured_outputs_worker
            runner.adaptive_verification runner.draft_tokens_handler
        """,
        "a pooling request's outputs, kept under a random name until its HTTP request ends": """
            runner.pooling_runner runner.late_interaction_runner
        """,
        "a draft's weights and activations, less its KV": "runner.speculator runner.drafter",
        "encoders' outputs, which are kept by boundary while a request needs them": """
            runner.encoder_cache runner.ec_connector
        """,
        "the pools' own memory, and kvseal's connector": """
            runner.extensible_kv_cache runner.*kv_block_zeroer runner.kv_connector
        """,
    }
)

# Recurrent layers, and the runner's state for them, that keep a request's state in the pools alone.
# By exact class: subclasses have buffers and copies of their own.
RECURRENT_CLASSES = {
    *("MambaMixer", "MambaMixer2", "ShortConv", "MambaHybridModelState"),
    *("QwenGatedDeltaNetAttention", "OlmoHybridGatedDeltaNetAttention"),
    *("KimiGatedDeltaNetAttention", "BailingMoELinearAttention", "MiniMaxText01LinearAttention"),
}
