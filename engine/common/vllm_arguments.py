"""The fate of each argument of vLLM 0.6 to 0.36 that headrace doesn't have under the same name."""

from collections.abc import Mapping
from typing import Any

from .porting import Table, accepted, asks_for_nothing, refused, works

_LEAVE_OUT = "leave it out"
_BEAMS = "there is no beam search, so sample with n and compare cumulative_logprob"
_PROCESSORS = "use logit_bias, allowed_token_ids, bad_words or structured_outputs"
_SPECULATIVE_KEYS = {
    "speculative_model": "model",
    "spec_model": "model",
    "spec_method": "method",
    "num_speculative_tokens": "num_speculative_tokens",
    "spec_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "speculative_max_model_len": "max_model_len",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
}


def _load_format(value: Any, _: Mapping[str, Any]) -> dict[str, Any]:
    if value == "dummy":
        return {"random_weights": True}
    if value not in ("auto", "hf", "gguf", "safetensors", "fastsafetensors", "runai_streamer"):
        raise ValueError("only safetensors and GGUF are read; use auto, and quantization='int4' for 4 bits")
    return {}


def _speculative_config(value: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Each of them brings all."""
    keys = [key for key in _SPECULATIVE_KEYS if not asks_for_nothing(given.get(key))]
    config = {_SPECULATIVE_KEYS[key]: "ngram" if given[key] == "[ngram]" else given[key] for key in keys}
    return {"speculative_config": config}


def _best_of(value: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    if value != given.get("n", 1):
        raise ValueError("only best_of=n is implemented; raise n, set logprobs=0 and keep the best cumulative_logprob")
    return {}


def _tokenization(value: Any, _: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(value) if isinstance(value, Mapping) else {"": True}
    if settings.pop("truncation", False):
        settings.setdefault("truncate_prompt_tokens", settings.pop("max_length", -1))
    own = {key: settings.pop(key) for key in ("truncate_prompt_tokens", "add_special_tokens") if key in settings}
    if not all(map(asks_for_nothing, settings.values())):
        raise ValueError(
            "only truncate_prompt_tokens, truncation with max_length, and add_special_tokens are implemented"
        )
    return own


def _renamed(name: str) -> Any:
    return lambda value, _: {name: value}


ENGINE = Table(
    works(
        "`dummy` is `random_weights`. `auto` and the safetensors loaders change nothing", "load_format", _load_format
    ),
    works("They become keys of `speculative_config`", " ".join(_SPECULATIVE_KEYS), _speculative_config),
    accepted("No checkpoint's code is ever run", "trust_remote_code code_revision model_impl"),
    accepted(
        "They tune vLLM's graphs and kernels",
        """enforce_eager compilation_config optimization_level performance_mode max_seq_len_to_capture
        max_context_len_to_capture cuda_graph_sizes cudagraph_capture_sizes max_cudagraph_capture_size ir_op_priority
        attention_backend attention_config disable_cascade_attn kernel_config enable_flashinfer_autotune monokernel
        moe_backend linear_backend sparse_indexer_topk_backend gdn_prefill_backend kda_prefill_backend
        kda_decode_backend mamba_config mamba_backend mamba_prefill_backend mamba_ssu_algorithm replayssm_buffer_len
        use_replayssm kv_sharing_fast_prefill swa_bounded_replay use_fp64_gumbel fully_sharded_loras
        lora_split_k_reduction specialize_active_lora speculative_disable_mqa_scorer speculative_disable_by_batch_size
        disable_logprobs_during_spec_decoding num_lookahead_slots""",
    ),
    accepted(
        "They tune vLLM's scheduler and cache",
        """swap_space block_size num_gpu_blocks_override preemption_mode use_v2_block_manager watermark
        enable_extensible_kv_cache disable_hybrid_kv_cache_manager prefix_caching_hash_algo prefix_match_unit
        prefix_cache_retention_interval mamba_block_size mamba_cache_mode enable_mamba_shared_prefix_checkpoint
        kv_offloading_size kv_offloading_backend num_scheduler_steps multi_step_stream_outputs scheduler_delay_factor
        disable_async_output_proc async_scheduling async_scheduling_depth stream_interval max_num_scheduled_tokens
        max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold max_num_active_seqs
        long_prefill_token_threshold_adaptive scheduler_reserve_full_isl prefill_schedule_interval enable_prefill_hold
        prefill_hold_ttft_weight prefill_hold_max_wait cache_aware_admission_window cache_aware_admission_threshold
        max_num_inflight_kv_loads max_async_kv_loads_per_step""",
    ),
    accepted(
        "They arrange vLLM's processes. Here one process drives the devices",
        """distributed_executor_backend worker_use_ray engine_use_ray disable_custom_all_reduce master_addr master_port
        distributed_timeout_seconds cpu_distributed_timeout_seconds numa_bind numa_bind_nodes numa_bind_cpus
        max_parallel_loading_workers tokenizer_pool_size tokenizer_pool_type tokenizer_pool_extra_config
        renderer_num_workers enable_shm_tensor_arena shutdown_timeout watchdog_config enable_fault_tolerance
        fault_tolerance_config fail_on_environ_validation enable_expert_parallel enable_ep_weight_filter enable_eplb
        eplb_config eplb_window_size eplb_step_interval eplb_log_balancedness num_redundant_experts enable_elastic_ep
        expert_placement_strategy elastic_ep_max_dp_size all2all_backend all2all_timeout_seconds enable_dbo ubatch_size
        dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule enable_hc_sp enable_batch_sharded_sampling
        dcp_comm_backend dcp_q_replicate dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
        pp_microbatch_min_tokens dp_sync_interval disable_nccl_for_dp_synchronization data_parallel_address
        data_parallel_rpc_port data_parallel_backend data_parallel_coordinator_startup_timeout_seconds""",
    ),
    accepted(
        "They tune how vLLM reads files",
        """safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size ignore_patterns
        model_loader_extra_config pt_load_map_location shuffle_safetensors_files release_weight_page_cache
        use_tqdm_on_load allow_deprecated_quantization""",
    ),
    accepted(
        "They concern vLLM's logs and metrics",
        """disable_log_stats disable_log_requests enable_log_requests aggregate_engine_logging logging_config log_level
        enable_logging_iteration_details show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces
        per_request_spec_decode_metrics kv_cache_metrics kv_cache_metrics_sample custom_histogram_buckets
        cudagraph_metrics enable_mfu_metrics enable_layerwise_nvtx_tracing jit_monitor_mode jit_monitor_verbose
        profiler_config ray_workers_use_nsight served_model_name""",
    ),
    accepted(
        "They concern how vLLM encodes images, or video, embeddings and towers' adapters, which a request can't have",
        """enable_mm_embeds enable_prompt_embeds interleave_mm_strings mm_processor_cache_gb
        mm_processor_cache_type mm_processor_device disable_mm_preprocessor_cache enable_mm_processor_stats
        mm_hasher_algorithm mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_tp_mode
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
        mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_every_wrap skip_mm_profiling video_pruning_rate
        video_pruning_method mm_tensor_ipc mm_ipc_gpu_memory_gb mm_device_do_normalize disable_chunked_mm_input
        encoder_cache_size enable_multimodal_encoder_data_parallel enable_tower_connector_lora""",
    ),
    refused("name the adapter in each request's `lora_request`", "default_mm_loras"),
    accepted(
        "`sleep` always works",
        """enable_sleep_mode sleep_mode_backend sleep_mode_offload_cudagraph enable_cumem_allocator
        enable_nccl_comm_suspend checkpoint_prepare_on_startup""",
    ),
    accepted(
        "Thoughts and structured output need no setting up",
        """reasoning_parser enable_reasoning guided_decoding_backend guided_decoding_disable_fallback""",
    ),
    accepted(
        "They only allow what a request may ask for, and such a request is refused",
        """enable_prompt_adapter max_prompt_adapters max_prompt_adapter_token enable_lora_bias lora_extra_vocab_size
        enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
        max_lora_cls_labels logits_processor_pattern enable_trace_replay""",
    ),
    refused(
        "an `LLM` both generates and embeds, and does nothing else",
        "task convert",
        "auto",
        "none",
        "generate",
        "embed",
        "embedding",
    ),
    refused("an `LLM` both generates and embeds, and does nothing else", "runner", "auto", "generate", "pooling"),
    refused("pass `PoolingParams` to `embed`", "pooler_config override_pooler_config"),
    refused("`tokenizer.json` or `tokenizer.model` is read, so leave it out", "tokenizer_mode", "auto", "hf", "slow"),
    refused("`config.json` is read, so use the model's Hugging Face release", "config_format", "auto", "hf"),
    refused(
        "the tokenizer is always loaded, so send ids and set `detokenize=False`", "skip_tokenizer_init tokens_only"
    ),
    refused("put the config and the weights in one folder", "hf_config_path model_weights"),
    refused(
        "put it in `hf_overrides`, with a larger `max_position_embeddings`",
        "rope_scaling rope_theta long_lora_scaling_factors",
    ),
    refused("leave it out, or lower `max_model_len` to the window", "disable_sliding_window"),
    refused(
        "the cache has no 8-bit form, and follows `dtype`",
        "kv_cache_dtype mamba_cache_dtype lora_dtype override_attention_dtype",
        "auto",
    ),
    refused("recurrent state is float32, so leave it out", "mamba_ssm_cache_dtype", "auto", "float32"),
    refused(
        "the cache is never rounded, so leave it out",
        """calculate_kv_scales quantization_param_path kv_cache_dtype_skip_layers mamba_cache_philox_rounds
        enable_mamba_cache_stochastic_rounding""",
    ),
    refused("use `quantization='int4'` or a 4-bit release", "quantization_config speculative_model_quantization"),
    refused(
        "weights stay on the device, so use `quantization='int4'` to fit them",
        "cpu_offload_gb cpu_offload_params offload_group_size offload_params",
    ),
    accepted("They tune offloading, which is refused", "offload_backend offload_num_in_group offload_prefetch_step"),
    refused("choose devices with `CUDA_VISIBLE_DEVICES` or `JAX_PLATFORMS`", "device device_ids", "auto", "cuda"),
    refused(
        "use `tensor_parallel_size`, on one machine",
        "pipeline_parallel_size prefill_context_parallel_size decode_context_parallel_size nnodes",
        1,
    ),
    refused("run an engine for each device, or a batch job on Ray", "data_parallel_size data_parallel_size_local", 1),
    refused(
        "run an engine for each device, or a batch job on Ray",
        """node_rank data_parallel_rank data_parallel_start_rank data_parallel_hybrid_lb data_parallel_external_lb
        data_parallel_multi_port_external_lb""",
    ),
    refused("requests run in their order of arrival", "scheduling_policy", "fcfs"),
    refused("the server has `max_queue`", "max_num_queued_reqs max_num_queued_tokens"),
    refused("every module of an adapter is applied, so leave it out", "lora_target_modules"),
    refused("use `enable_lora` and `lora_request`", "qlora_adapter_name_or_path"),
    refused(_PROCESSORS, "logits_processors masked_token_ids"),
    refused("pass `chat_template` and `chat_template_kwargs`", "chat_template_config"),
    refused(
        "say so in the schema or the regex",
        """structured_outputs_config guided_decoding_disable_any_whitespace
        guided_decoding_disable_additional_properties""",
    ),
    refused("drafts never change the output, so leave it out", "spec_decoding_acceptance_method", "rejection_sampler"),
    refused(
        "drafts never change the output, so leave it out",
        "typical_acceptance_sampler_posterior_threshold typical_acceptance_sampler_posterior_alpha",
    ),
    refused("call `update_weights`", "weight_transfer_config worker_extension_cls model_share_config"),
    refused("vLLM's plugins don't run here", "worker_cls", "auto"),
    refused(
        "vLLM's plugins don't run here",
        """scheduler_cls io_processor_plugin reasoning_parser_plugin model_class_overrides additional_config
        override_neuron_config kv_transfer_config kv_events_config ec_transfer_config ec_events_config
        ec_manager_config""",
    ),
    refused(
        _LEAVE_OUT,
        """enable_return_routed_experts return_sampling_mask aux_output_config reasoning_config watermark_config
        diffusion_config engram_config mm_encoder_only sleep_preserve_parameter_names""",
    ),
)

SAMPLING = Table(
    works("It is `structured_outputs`", "guided_decoding", _renamed("structured_outputs")),
    works("Only when it equals `n`", "best_of", _best_of),
    accepted("No space is ever put between special tokens", "spaces_between_special_tokens"),
    accepted(
        "They tune vLLM's bookkeeping", "skip_clone output_text_buffer_length stream_interval skip_reading_prefix_cache"
    ),
    refused(_BEAMS, "use_beam_search early_stopping"),
    refused(_BEAMS, "length_penalty num_beams", 1),
    refused(_PROCESSORS, "logits_processors extra_args"),
    refused(
        "use `llm.score`, or raise `max_logprobs`", "logprob_token_ids prompt_logprob_token_ids prompt_logprob_start"
    ),
    refused("use the penalties, or `thinking_token_budget`", "repetition_detection"),
    refused(_LEAVE_OUT, "flat_logprobs watermarking routed_experts_prompt_start trace_decode_token_ids"),
    refused("that is transformers' name for `max_tokens`", "max_new_tokens"),
)

STRUCTURE = Table(
    accepted("There is one back end", "backend backend_was_auto disable_fallback"),
    refused("give a JSON schema, a regex or choices", "grammar structural_tag"),
    refused("use a regex to fix the spacing", "whitespace_pattern disable_any_whitespace"),
    refused("set `additionalProperties` to false in the schema", "disable_additional_properties"),
)

POOLING = Table(
    accepted("They tune vLLM's bookkeeping", "requires_token_ids skip_reading_prefix_cache output_kind"),
    refused("only embeddings are implemented", "task", "embed"),
    refused(
        "only embeddings are implemented",
        """softmax activation step_tag_id returned_token_ids late_interaction_params late_chunking_params extra_kwargs
        additional_data""",
    ),
)

# Of `generate`, `chat` and `embed`.
CALL = Table(
    works(
        "Its `truncate_prompt_tokens`, `truncation`, `max_length` and `add_special_tokens`",
        "tokenization_kwargs",
        _tokenization,
    ),
    accepted("A template gets text or parts, whichever it takes", "chat_template_content_format"),
    accepted("They concern vLLM's traces and routing", "trace_headers prompt_text session_id kv_hints"),
    refused("requests run in their order of arrival", "priority"),
    refused("set `structured_outputs` in the `SamplingParams`", "guided_options_request"),
    refused("use `lora_request`", "prompt_adapter_request"),
    refused("put it in each prompt's mapping", "cache_salt"),
    refused(_LEAVE_OUT, "data_parallel_rank reasoning_ended reasoning_parser_kwargs"),
)

# The flags of `vllm serve` that are not the engine's.
SERVER = Table(
    accepted(
        "Tool calls and usage need no setting up",
        """enable_auto_tool_choice tool_call_parser chat_template_content_format enable_prompt_tokens_details
        enable_prompt_token_ids""",
    ),
    accepted(
        "They concern vLLM's logs and processes",
        """uvicorn_log_level disable_uvicorn_access_log disable_access_log_for_endpoints max_log_len enable_log_outputs
        enable_log_deltas log_error_stack log_config_file enable_per_request_metrics enable_server_load_tracking
        api_server_count disable_frontend_multiprocessing disable_fastapi_docs enable_offline_docs
        data_parallel_supervisor_port dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
        dp_supervisor_probe_failure_threshold endpoint_plugin_stop_timeout""",
    ),
    accepted(
        "They concern routes that don't exist here",
        """cohere_is_reasoning_model cohere_format anthropic_disabled_thinking_effort enable_flash_late_interaction
        mm_tensor_refs_config trust_request_mm_kwargs""",
    ),
    refused("put the flags in a file, one a line, and use `--flagfile`", "config"),
    refused(
        "put a proxy in front of the server",
        """ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers enable_ssl_refresh uds root_path middleware
        allow_credentials enable_request_id_headers sse_keep_alive_interval h11_max_incomplete_event_size
        h11_max_header_count""",
    ),
    refused("`--allowed_origins` allows every method and header", "allowed_methods allowed_headers", ["*"]),
    refused("a request can't supply a template, so use `--chat_template`", "trust_request_chat_template"),
    refused("set `return_token_ids` in the request", "return_tokens_as_token_ids"),
    refused("set `stream_options` in the request", "enable_force_include_usage"),
    refused(_LEAVE_OUT, "response_role", "assistant"),
    refused(
        _LEAVE_OUT,
        """headless headless_client_handshake_address grpc grpc_port prompt_adapters reasoning_effort_map tool_server
        tool_parser_plugin tool_strict_level exclude_tools_when_tool_choice_none enable_tokenizer_info_endpoint
        enable_scale_out fingerprint_mode fingerprint_value max_tokenize_tokens""",
    ),
)
