"""Every place where kvseal changes SGLang, or relies on its insides late."""

from kvseal.engines.patches import FAIR, METERED, UNCACHED, PatchTable
from kvseal.engines.sglang.environment import ENV, RENDEZVOUS

TIME_LIMIT = "gives a tool's patterns a time limit"
SOCKET = "serves on a Unix socket alone"
MOVES = "tells the ledger which pages are taken and freed"
FOLLOWS = "follows pages between rows and the tree by it"
IN_TURN = "holds a request until its turn"
BY_BOUNDARY = "compiles and keeps grammars by boundary"
APART = "keeps a request that may not cache away from the tree"
DRAFTED = "zeroes a request's row of it when the request ends"
NO_PORTS = "joins its processes by Unix sockets, and not by TCP ports"
IN_ORDER = "has each group take a policy in order with its requests"
STATES = "checks the slots of recurrent states in it"
MIRRORS = "follows the slots of recurrent states by it"
PAIRS = "follows which window page is beside each page by it"
MEDIA = "keeps each request's media apart by it"
TRIED = "tries each grammar first"

API_SERVER = PatchTable(
    "SGLang",
    {
        # It reads SGLANG_HOST_IP by hand.
        "sglang.srt.environ:envs": dict.fromkeys(
            sorted({*ENV, RENDEZVOUS} - {"SGLANG_HOST_IP"}),
            "sets it, and SGLang would pass over a renamed variable",
        ),
        "sglang.srt.entrypoints.engine": {
            "set_prometheus_multiproc_dir()": "keeps the folder that already has metrics in it",
            "launch_dummy_health_check_server(...)": "opens no such port, and takes SIGTERM there",
            "_set_envs_and_config(...)": "takes SIGQUIT back on a worker, to say why it stops",
            "run_data_parallel_controller_process(...)": "puts its own function in its place",
        },
        "sglang.srt.server_args": {"attn_dp_enabled_of(cfg)": NO_PORTS},
        "sglang.srt.entrypoints.http_server": {
            "_reserve_http_socket(server_args)": SOCKET,
            "_reserved_sockets(config, reserved_socket)": SOCKET,
            "_wait_and_warmup(...)": "skips it: it sends unsalted requests to a port of another's",
        },
        "starlette.routing:Router": {"lifespan_context": "starts the watch in it"},
        "sglang.srt.managers.tokenizer_manager:TokenizerManager": {
            "generate_request(self, obj, ...)": TRIED,
            "_create_tokenized_object(self, ...)": "refuses ids that would stop the scheduler",
            "_dispatch_to_scheduler(self, obj)": "sends a new policy ahead of each request",
            "server_status": "sets it in the warm-up's place",
            "_init_req_state(self, obj, request)": METERED,
            "rid_to_state": METERED,
        },
        "sglang.srt.managers.tokenizer_manager:ReqState": dict.fromkeys(
            ("obj", "request_stats", "output_ids", "time_stats"), METERED
        ),
        "sglang.srt.managers.io_struct:GenerateReqInput": {"lora_path": "names the adapter in it"},
        "sglang.srt.entrypoints.openai.serving_base:OpenAIServingBase": {
            "_resolve_lora_path(self, request_model, explicit_lora_path)": "takes an adapter's "
            "name as a model's",
        },
        "sglang.srt.entrypoints.openai.serving_responses:OpenAIServingResponses": {
            "create_responses(self, request, raw_request)": "notes the adapter",
            "_generate_with_builtin_tools(self, request_id, request_prompt, adapted_request, "
            "...)": "passes the adapter on, which SGLang leaves out",
        },
        "sglang.srt.entrypoints.openai.serving_chat": {
            "Draft202012Validator": "checks tools' schemas in a trial, and not on the event loop",
        },
        "sglang.srt.sampling.sampling_params:SamplingParams": dict.fromkeys(
            ("json_schema", "regex", "ebnf", "structural_tag"), TRIED
        ),
        "sglang.srt.constrained.base_grammar_backend:BaseGrammarBackend": {
            "_init_value_dispatch(self, key, require_reasoning)": TRIED,
        },
        "sglang.srt.entrypoints.openai.parallel_prompt_encode": {
            "_SEGMENT_CACHE_MAX_ENTRY_TOKENS": "turns off a cache of tenants' messages",
        },
        "sglang.srt.function_call.qwen4_detector": {"_compiles(...)": UNCACHED},
        "sglang.srt.constrained.inkling2_grammar": {"json_response_grammar(...)": UNCACHED},
        "sglang.srt.function_call.response_template_structural_tag": {
            "_regex_compiles(...)": UNCACHED,
            "_json_compiles(...)": UNCACHED,
            "_holds_xml_arguments(...)": UNCACHED,
            "_endings(...)": UNCACHED,
            "_spells_closer(...)": UNCACHED,
        },
        "sglang.srt.multimodal.media_io": {
            "_MAX_MEDIA_URL_REDIRECTS": "follows none: the gate sees only a URL's first host",
        },
        "sglang.srt.multimodal.processors.executor:MultimodalProcessorExecutor": {
            "_run(self, function, args, kwargs)": "ends a request that marks media it lacks",
        },
        "jsonschema._keywords": {"re": TIME_LIMIT},
        "jsonschema._legacy_keywords": {"re": TIME_LIMIT},
        "jsonschema._utils": {"re": TIME_LIMIT},
    },
)

CONTROLLER = PatchTable(
    "SGLang",
    {
        "sglang.srt.managers.data_parallel_controller:DataParallelController": {
            "launch_dp_attention_schedulers(self, server_args, port_args)": NO_PORTS,
            "workers": NO_PORTS,
            "send_control_message(self, obj)": IN_ORDER,
            "send_to_all_workers(self, obj)": IN_ORDER,
        },
        "sglang.srt.server_args:PortArgs": {
            "init_new(server_args, dp_rank, worker_ports)": NO_PORTS
        },
    },
)

LOG = PatchTable(
    "SGLang",
    {"sglang.srt.managers.req:Req": {"__repr__(self)": "keeps prompts out of the watchdog's dump"}},
)

SCHEDULER = PatchTable(
    "SGLang",
    {
        "sglang.srt.managers.scheduler": {"Scheduler": "puts its own subclass in its place"},
        "sglang.srt.managers.scheduler:Scheduler": {
            "init_model_config(self)": "judges the model before it loads",
            "run_event_loop(self)": "zeroes the pools when it ends",
            "set_internal_state(self, recv_req)": "takes the policy, and the API process's calls",
            "flush_cache(self, ...)": "refuses it: it would forget pages and not zero them",
            "_create_generation_req(self, ...)": "verifies the salt",
            "_add_request_to_queue(self, req, ...)": "refuses a request with no valid salt",
            "_reject_bad_request(self, req, error_msg)": "refuses requests with it",
            "get_next_batch_to_run(self, running_batch, last_batch)": "merges no turn's part twice",
            "get_new_batch_prefill(self, running_batch)": "begins a turn",
            "get_num_allocatable_reqs(self, running_bs, ...)": FAIR,
            "can_schedule_lora_req(self, req, running_loras)": FAIR,
            "max_queued_requests": FAIR,
            "enable_lora": FAIR,
            "get_prefill_adder_class(self)": IN_TURN,
            "update_running_batch(self, batch)": "decodes one boundary's part of the batch",
            "run_batch(self, batch, ...)": "checks the step, and carries out its plan",
            "process_batch_result(self, batch, result)": "confirms the step first",
            "on_idle(self)": "zeroes pages on an idle engine",
            "maybe_sleep_on_idle(self)": "keeps a group awake while groups take turns",
            "increment_scheduler_iterations(self)": "has groups take turns by it",
            "prefill_delayer": "answers it for a group that reads no prompt",
            "running_mbs": "puts a turn's part back in its micro-batch",
            "is_mixed_chunk": "turns it off in a boundary's turn",
        },
        "sglang.srt.managers.scheduler:SchedulerRequestReceiver": {
            "_split_work_and_control_reqs(self, recv_reqs)": IN_ORDER,
        },
        "sglang.srt.managers.scheduler:SchedulePlanner": {
            "calc_priority(self, ...)": "puts the waiting requests in a fair order",
            "chunked_req_limit(self, chunked_req, waiting_queue, budget, page_size, ...)": FAIR,
        },
        "sglang.srt.managers.scheduler:RequestRetirer": {
            "retract(self, req, evict_for_req_count, offload_kv)": FAIR,
        },
        "sglang.srt.managers.scheduler:PrefillAdder": {
            "add_one_req(self, req, ...)": IN_TURN,
            "preempt_to_schedule(self, req, ...)": IN_TURN,
        },
        "sglang.srt.managers.scheduler:SchedulerInvariantChecker": {
            "run(self, ...)": "skips it after a violation: a lost page would end the process",
        },
        "sglang.srt.managers.schedule_batch:ScheduleBatch": {
            "prepare_for_decode(self)": "puts it off until the batch is cut to one boundary",
            "batch_is_full": FAIR,
            "input_ids": "drops them after a boundary's turn, so the next step fetches its own",
        },
        "sglang.srt.managers.req:Req": {
            "+kvseal": "notes whose the request is",
            "seqlen": FAIR,
            "lora_id": FAIR,
            "resumable_by_reprefill": FAIR,
            "cache_salt": APART,
            "_user_cache_salt": APART,
            "skip_radix_cache_insert": APART,
            "to_finish": "ends a request whose grammar is too slow",
        },
        "sglang.srt.managers.req:ReqKvInfo": {"cache_protected_len": FOLLOWS},
        "sglang.srt.managers.req_types:MultimodalDataItem": {"identity": MEDIA, "cache_key": MEDIA},
        "sglang.srt.managers.mm_schedule": {"embedding_cache": MEDIA},
        "sglang.srt.mem_cache.multimodal_cache:MultiModalStaticCache": {
            "mm_cache": MEDIA,
            "free(self, mm_hash, mm_embedding_allocator)": MEDIA,
        },
        "sglang.srt.mem_cache.allocator:BaseTokenToKVPoolAllocator": {"free_group": MOVES},
        "sglang.srt.mem_cache.allocator:TokenToKVPoolAllocator": {
            "alloc(self, need_size)": MOVES,
            "free(self, free_index)": MOVES,
            "free_group_end(self)": MOVES,
            "free_segment(self, free_index, start_pos)": MOVES,
        },
        "sglang.srt.mem_cache.allocator:PagedTokenToKVPoolAllocator": {
            "alloc(self, need_size)": MOVES,
            "alloc_extend(self, ...)": MOVES,
            "alloc_decode(self, ...)": MOVES,
            "_release_page_ids(self, *page_ids)": MOVES,
            "free_group_end(self)": MOVES,
            "free_segment(self, free_index, start_pos)": MOVES,
        },
        "sglang.srt.mem_cache.allocator.mamba:MambaSlotAllocator": {
            "_do_alloc(self, need_size)": MOVES,
            "free(self, free_index, ...)": MOVES,
        },
        "sglang.srt.mem_cache.memory_pool:ReqToTokenPool": {"free(self, req)": "ends its ticket"},
        "sglang.srt.mem_cache.memory_pool:MHATokenToKVPool": {
            "is_quantized_kv_cache": "refuses a pool that keeps scales",
        },
        "sglang.srt.mem_cache.cache_init_params:CacheInitParams": {
            "tree_core_backend": "picks the tree in Python: the one in Rust tells nothing",
        },
        "sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache": {
            "pretty_print(self)": "skips it: it prints the lengths of every tenant's prompts",
            "_evict_device_leaf(self, node_id, tracker)": "takes pages out of the tree with it",
            "checkpoint_into_tree(self, req, up_to, ...)": FOLLOWS,
            "ongoing_prefetch": "tells by it which requests wait for the store",
        },
        "sglang.srt.mem_cache.unified_cache.unified_tree_core:UnifiedTreeCore": {
            "_update_evictable_leaf_sets(self, node)": "learns which nodes are locked or unlocked",
            "_split_node(self, key, child, split_len)": "follows pages to their new node",
            "_node_arena": "tells by it whether a node is still in the tree",
        },
        "sglang.srt.mem_cache.radix_cache:RadixKey": {"cache_salt": "withdraws a node by it"},
        "sglang.srt.mem_cache.pool_host.base": {
            "HICACHE_HOST_MEMORY_RESERVE_BYTES": "lowers it, since host memory only stages pages",
        },
        "sglang.srt.constrained.grammar_manager:GrammarManager": {
            "process_req_with_grammar(self, req)": BY_BOUNDARY,
        },
        "sglang.srt.constrained.base_grammar_backend:BaseGrammarBackend": {
            "_init_value_dispatch(self, key, require_reasoning)": BY_BOUNDARY,
            "get_cached_or_future_value(self, key, require_reasoning)": BY_BOUNDARY,
            "set_cache(self, ...)": BY_BOUNDARY,
        },
        "sglang.srt.constrained.xgrammar_backend:XGrammarGrammar": {"matcher": "times it"},
        "sglang.srt.constrained.reasoner_grammar_backend:ReasonerGrammarObject": {
            "grammar": "times the grammar inside",
        },
    },
)

SPECULATION = PatchTable(
    "SGLang",
    {
        "sglang.srt.managers.overlap_utils:FutureMap": {
            "flush_deferred_relay(self)": "has a row written before it is zeroed",
            **dict.fromkeys(("hidden_states_buf", "topk_p_buf", "topk_index_buf"), DRAFTED),
            **dict.fromkeys(("draft_probs_buf", "dsa_topk_indices_buf"), DRAFTED),
        },
        "sglang.srt.managers.req:ReqKvInfo": {
            "kv_allocated_len": "checks a row as far as a draft may write in it",
        },
    },
)

HYBRID = PatchTable(
    "SGLang",
    {
        "sglang.srt.mem_cache.memory_pool:HybridReqToTokenPool": {
            "set_mamba_ping_pong_slot(self, req, idx, value)": "has the new slot claimed",
            "req_index_to_mamba_index_mapping": STATES,
            "req_index_to_mamba_ping_pong_track_buffer_mapping": STATES,
        },
        "sglang.srt.mem_cache.allocator.mamba:MambaSlotAllocator": {
            "alloc_group_end(self)": MIRRORS
        },
        "sglang.srt.mem_cache.kv.state_storage:StateStorage": {"acquire(self, ...)": MIRRORS},
        "sglang.srt.managers.req:ReqKvInfo": {
            **dict.fromkeys(("mamba_pool_idx", "mamba_ping_pong_track_buffer"), STATES),
            **dict.fromkeys(("mamba_cow_src_index", "mamba_needs_clear"), STATES),
        },
        "sglang.srt.managers.schedule_batch:ScheduleBatch": {
            "_collect_deferred_mamba_cow_and_clear(self, reqs)": "learns whose each copy is",
            **dict.fromkeys(("mamba_cow_src_indices", "mamba_cow_dst_indices"), STATES),
            **dict.fromkeys(
                ("mamba_clear_indices", "mamba_track_indices", "decoding_reqs"), STATES
            ),
        },
        "sglang.srt.mem_cache.unified_cache.components.mamba:MambaComponent": {
            "commit_insert_component_data(self, node, ...)": "learns which node has a new state",
        },
    },
)

WINDOWED = PatchTable(
    "SGLang",
    {
        "sglang.srt.mem_cache.allocator.swa:SWATokenToKVPoolAllocator": {
            "full_attn_allocator": MOVES,
            "swa_attn_allocator": MOVES,
            "supports_fused_decode_write": "turns it off: it takes a window's pages unseen",
            "alloc(self, need_size)": PAIRS,
            "alloc_extend(self, ...)": PAIRS,
            "alloc_decode(self, ...)": PAIRS,
            "set_full_to_swa_mapping(self, full_indices, swa_indices)": PAIRS,
            "translate_swa_indices_for_transfer(self, kv_indices)": PAIRS,
            "free_swa_segment(self, free_index, start_pos)": MOVES,
            "free_group_end(self)": MOVES,
            "full_to_swa_index_mapping": "checks the slots of window layers in it",
        },
        "sglang.srt.mem_cache.pool_host.group:PoolEntry": dict.fromkeys(
            ("device_alloc_fn", "device_free_fn"), MOVES
        ),
        "sglang.srt.mem_cache.unified_cache.unified_tree_core:UnifiedTreeCore": {
            "set_component_device_value(self, node_id, ...)": "learns which node has a new window",
        },
        "sglang.srt.managers.schedule_batch:ScheduleBatch": {
            "prefix_lens": "finds by it where each window begins",
        },
    },
)

STORE = PatchTable(
    "SGLang",
    {
        "sglang.srt.mem_cache.utils": {
            "storage_namespace_seed(extra_key, cache_salt)": "names pages by a keyed hash",
            "get_hash_str(token_ids, prior_hash, page_size)": "names pages by a keyed hash",
        },
        "sglang.srt.managers.cache_controller": {
            "ensure_native_hash()": "skips it: it compiles an unused hash, for a minute",
        },
        "sglang.srt.managers.cache_controller:HiCacheController": {
            "start_loading(self)": "zeroes a load's pages first",
        },
        "sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache": {
            "_handle_prefetch_result(self, operation)": "has a rejected entry saved again",
            "sidecar_pool_specs": "learns which pools go by another's pages",
        },
        "sglang.srt.mem_cache.pool_host.base:HostKVCache": {
            "alloc(self, need_size)": "waits until a staging page is zero",
            "free(self, indices)": "zeroes a staging page",
            "backup_from_device_all_layer(self, ...)": "zeroes the device's buffers after it",
        },
        "sglang.srt.mem_cache.hicache_storage:HiCacheStorage": {
            "register_mem_pool_host(self, mem_pool_host)": "finds the host's pools itself",
            "register_mem_host_pool_v2(self, host_pool, host_pool_name)": "finds the others itself",
            "requires_rank_local_backup": "chooses for each pool which ranks write it",
            "batch_exists(self, keys, extra_info)": "looks pages up",
            "batch_exists_v2(self, keys, pool_transfers, extra_info)": "looks up all their pools",
            "batch_get_v2(self, transfers, extra_info)": "opens the other pools' pages",
            "batch_set_v2(self, transfers, extra_info)": "seals the other pools' pages",
            "batch_get_v1(self, keys, host_indices, extra_info)": "opens pages",
            "batch_set_v1(self, keys, host_indices, extra_info)": "seals pages",
            "exists(self, key)": "looks a page up",
            "close(self)": "closes the store",
            **dict.fromkeys(("get", "set", "batch_get", "batch_set"), "has no use for it"),
        },
    },
)
