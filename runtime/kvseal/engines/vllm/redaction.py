"""Keeps requests' text out of vLLM's log."""

from kvseal.engines.launch.logs import Redaction

REDACTION = Redaction(
    quoting_loggers=(
        # What reads a request: its fields, messages, tools, media and grammar.
        *("vllm.entrypoints", "vllm.renderers", "vllm.inputs", "vllm.sampling_params"),
        *("vllm.tokenizers", "vllm.transformers_utils", "vllm.utils.func_utils"),
        *("vllm.multimodal", "vllm.connections", "vllm.model_executor.models", "vllm.models"),
        *("vllm.v1.engine.input_processor", "vllm.v1.structured_output"),
        # What reads a reply.
        *("vllm.parser", "vllm.tool_parsers", "vllm.reasoning"),
        *("vllm.outputs", "vllm.v1.engine.detokenizer"),
        # After a crash, it prints the batch's stop strings and schemas.
        "vllm.logging_utils.dump_input",
        *("asyncio", "transformers", "mistral_common", "xgrammar"),
    ),
    quoting_functions=(
        *("generate", "encode", "_handle_request_validation_error", "update_from_output"),
        *("_reject_on_missing_encoder_input", "_reject_on_encoder_cache_embed_mismatch"),
    ),
    spared_loggers=("vllm.entrypoints.launchers", "vllm.entrypoints.cli", "vllm.v1.executor"),
    spared_functions=("run_engine_core", "output_handler"),
)
