"""Every place where kvseal changes vLLM, or relies on its insides late."""

from kvseal.engines.patches import FAIR, METERED, UNCACHED, PatchTable
from kvseal.engines.vllm.environment import ENV

NO_TRANSFER = "drops it: a client can set it, and vLLM reads it unguarded"
MEDIA = "empties the encoder's cache, which no purge would reach"
READ = "reads it while it serves, perhaps only in a rare step"
GATHERED = "zeroes the KV that kernels gather there"
NO_WORK = "does nothing here: whole blocks move between steps, so CUDA graphs stay whole"

API_SERVER = PatchTable(
    "vLLM",
    {
        "vllm.envs": dict.fromkeys(ENV, "sets it, and vLLM would pass over a renamed variable"),
        "vllm.engine.arg_utils:AsyncEngineArgs": {
            "create_engine_config(self, ...)": "takes SIGTERM back while the engine starts",
        },
        "vllm.v1.engine.async_llm:AsyncLLM": {
            "__init__(self, vllm_config, ...)": "judges the config, and then starts the watch",
            "add_request(self, request_id, prompt, params, ...)": "tries each grammar first",
            "shutdown(self, timeout)": "leaves the workers time for their last scrub",
        },
        "vllm.v1.engine.input_processor:InputProcessor": {
            "process_inputs(self, ...)": "checks the salt again, which a route may have dropped",
            "process_inputs_async": "checks the salt again, which a route may have dropped",
        },
        "vllm.v1.engine.output_processor:OutputProcessor": {
            "process_outputs(self, ...)": "tells the core that a stop string is not an abort",
            "add_request(self, request, prompt, parent_req, request_index, queue)": METERED,
            "request_states": METERED,
        },
        "vllm.v1.engine.output_processor:RequestState": dict.fromkeys(
            ("prompt_len", "num_cached_tokens", "is_prefilling", "detokenizer", "stats"), METERED
        ),
        "vllm.sampling_params:SamplingParams": {
            "_validate_structured_outputs(self, model_config, structured_outputs_config, "
            "tokenizer)": "runs it in a grammar's trial, and not on the shared event loop",
        },
    },
)

# From 0.35 on.
TOOL_PARSERS = PatchTable(
    "vLLM",
    {
        "vllm.parser.response_template_grammar": {
            "_regex_compiles(...)": UNCACHED,
            "_json_compiles(...)": UNCACHED,
            "_endings(...)": UNCACHED,
            "_spells_closer(...)": UNCACHED,
        },
    },
)

GRAMMARS = PatchTable(
    "vLLM",
    {
        "vllm.v1.structured_output:StructuredOutputManager": {
            "grammar_init(self, request)": "compiles by boundary, once the salt is verified",
            "+backend": "sets the back end with which 0.32 makes its masks",
        },
        "vllm.v1.structured_output.request:StructuredOutputRequest": {
            "grammar": "gives the request its matcher",
            "structured_output_key": "names a grammar by it",
        },
        "vllm.v1.structured_output.backend_xgrammar:XgrammarGrammar": {"matcher": "times it"},
        "vllm.v1.structured_output.backend_outlines": {
            "get_outlines_cache()": "turns that cache off, which all tenants would share",
        },
    },
)

SCHEDULER = PatchTable(
    "vLLM",
    {
        "vllm.config:SchedulerConfig": {"policy": FAIR},
        "vllm.v1.engine.core:EngineCore": {"+kvseal_call": "answers the API process with it"},
        "vllm.v1.core.sched.scheduler:Scheduler": {
            "add_request(self, request)": "verifies the salt, and gives the request a ticket",
            "finish_requests(self, request_ids, finished_status)": "tells stops from aborts",
            "has_requests(self)": "wakes an idle engine to zero blocks",
            "schedule(self, ...)": "checks the step, and adds its plan",
            "update_from_output(self, scheduler_output, ...)": "confirms the step first",
            "_handle_blocked_waiting_request(self, request)": "holds a request until its turn",
            "_preempt_request(self, request, timestamp, ...)": FAIR,
            **dict.fromkeys(("waiting", "kv_holding_waiting", "reset_preempted_req_ids"), FAIR),
            **dict.fromkeys(("max_num_active_reqs", "max_num_scheduled_tokens"), FAIR),
            **dict.fromkeys(("current_step", "running", "requests", "lora_config"), FAIR),
            **dict.fromkeys(("vllm_config", "block_size", "kv_cache_manager"), READ),
            "mamba_partial_cache_hit": "refuses a hit that ends inside a recurrent layer's block",
        },
        "vllm.v1.core.sched.output:SchedulerOutput": {
            "+kvseal_plan": "sends the plan in it",
            "kv_cache_block_copies": "checks each copy, and takes out those that are foreign",
            **dict.fromkeys(("scheduled_new_reqs", "scheduled_cached_reqs"), READ),
            **dict.fromkeys(("num_scheduled_tokens", "total_num_scheduled_tokens"), READ),
            **dict.fromkeys(("preempted_req_ids", "kv_connector_metadata"), READ),
        },
        "vllm.v1.core.sched.request_queue:RequestQueue": {
            "remove_requests(self, requests)": FAIR,
            "prepend_requests(self, requests)": FAIR,
        },
        "vllm.v1.core.single_type_kv_cache_manager:MambaManager": {
            "num_speculative_blocks": "learns by it which column of a table has the running state",
        },
        "vllm.v1.core.kv_cache_manager:KVCacheManager": {
            "prefix_cache_lookup_enabled(self, request)": "bars hits that the policy forbids",
        },
        "vllm.v1.core.block_pool:BlockPool": {
            "get_new_blocks(self, num_blocks)": "tells the ledger what is allocated",
            "touch(self, blocks)": "tells the ledger what is shared",
            "free_blocks(self, ordered_blocks, evict_first?)": "tells the ledger what is released",
            "get_num_free_blocks(self)": FAIR,
            "evict_blocks(self, block_ids)": "takes blocks out of the prefix index",
        },
        "vllm.v1.request:Request": {
            "+kvseal_tenant": FAIR,
            "is_prefill_chunk": FAIR,
            "kv_transfer_params": NO_TRANSFER,
            "ec_transfer_params": NO_TRANSFER,
            "next_decode_eligible_step": "keeps a running request out of another's turn",
            **dict.fromkeys(("request_id", "client_index", "status", "is_finished(self)"), READ),
            **dict.fromkeys(("cache_salt", "lora_request", "mm_features", "resumable"), READ),
            **dict.fromkeys(("prompt_token_ids", "prompt_embeds", "prefill_stats"), READ),
            **dict.fromkeys(("num_tokens", "num_prompt_tokens", "num_computed_tokens"), READ),
            **dict.fromkeys(("num_in_flight_tokens", "num_preemptions", "pooling_params"), READ),
            **dict.fromkeys(("sampling_params", "structured_output_request"), READ),
        },
        "vllm.multimodal.inputs:MultiModalFeatureSpec": {"identifier": "scopes it by boundary"},
        "vllm.v1.core.encoder_cache_manager:EncoderCacheManager": dict.fromkeys(
            ("freeable", "cached", "num_embeds_by_hash", "freed", "num_free_slots"), MEDIA
        ),
    },
)
# From 0.36 on.
CHECKPOINTS = PatchTable(
    "vLLM",
    {
        "vllm.v1.core.kv_cache_manager:KVCacheManager": {
            "take_mamba_prefill_checkpoints(self)": "gives an owner to a block that is in no table",
        },
        "vllm.v1.core.sched.output:SchedulerOutput": {
            "mamba_prefill_checkpoints": "saves those blocks by it",
        },
    },
)

WORKER = PatchTable(
    "vLLM",
    {
        "vllm.v1.worker.gpu_worker:Worker": {
            "execute_model(self, scheduler_output)": "carries out the step's plan first",
            "shutdown(self)": "zeroes the pools first",
        },
        "vllm.v1.worker.workspace:WorkspaceManager": {"_current_workspaces": GATHERED},
        "vllm.model_executor.layers.attention.mla_attention:MLACommonMetadataBuilder": {
            "chunked_prefill_workspace": GATHERED,
        },
    },
)
# Each runs once the tables have a step's changes, and before any kernel. 0.35 has only the first.
RUNNER_V2 = PatchTable(
    "vLLM",
    {
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner": {
            "prepare_attn(self, ...)": "checks the block tables first",
        },
    },
)
RUNNER_V1 = PatchTable(
    "vLLM",
    {
        "vllm.v1.worker.gpu_model_runner:GPUModelRunner": {
            "_prepare_inputs(self, ...)": "checks the block tables first",
        },
    },
)
RECURRENT_V1 = PatchTable(
    "vLLM",
    {
        "vllm.v1.worker.mamba_utils": {
            "collect_mamba_copy_meta(copy_bufs, kv_cache_config, mamba_state_copy_funcs, "
            "mamba_group_ids, src_block_idx, dest_block_idx, accept_token_bias, req_state, "
            "forward_context)": "has a recurrent state copied by the tables that it has checked",
        },
    },
)

CONNECTOR = PatchTable(
    "vLLM",
    {
        "vllm.config:VllmConfig": {
            "num_prefill_lookahead_tokens": "learns by it which tokens a draft's KV depends on",
        },
        "vllm.v1.core.kv_cache_utils:KVCacheBlock": {
            "block_hash_num_tokens": "learns by it which tokens a recurrent state stands for",
        },
        "vllm.distributed.kv_transfer.kv_connector.v1.base:SupportsHMA": {
            "request_finished_all_groups(self, request, block_ids)": "forgets the prompt",
        },
        "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": {
            "shutdown(self)": "zeroes what is staged",
            "requires_kv_delivery": "says that a save may be dropped",
            "set_xfer_handshake_metadata_pp_aware(self, metadata)": "learns the ranks' formats",
            "get_num_new_matched_tokens(self, request, num_computed_tokens)": "offers a hit",
            "update_state_after_alloc(self, request, blocks, num_external_tokens)": "plans a load",
            "build_connector_meta(self, scheduler_output)": "plans saves",
            "update_connector_output(self, connector_output)": "learns which loads failed",
            "register_kv_caches(self, kv_caches)": "finds each pool's tensors",
            "get_handshake_metadata(self)": "tells the scheduler its block formats",
            "start_load_kv(self, forward_context, **kwargs)": "starts loads",
            "wait_for_save(self)": "copies saves out",
            "get_transfer_results(self, finished_req_ids)": "ends loads",
            "wait_for_layer_load(self, ...)": NO_WORK,
            "save_kv_layer(self, ...)": NO_WORK,
        },
    },
)
