# The launch flags that the engines' makers publish, in vllm-project/recipes and SGLang's cookbook.
# `why` is what import must say of one that kvseal cannot serve as it is.
# `store` is whether its flags allow a store.
- name: glm-5.3-low-latency
  model: zai-org/GLM-5.3
  gpus: 8
  command: python3 -m sglang.launch_server --model-path zai-org/GLM-5.3 --tp 8 --speculative-algorithm
    EAGLE --speculative-num-steps 5 --speculative-eagle-topk 1 --speculative-num-draft-tokens 6 --mem-fraction-static
    0.8 --host 0.0.0.0 --port 30000
  store: true
- name: glm-5.3-throughput
  model: zai-org/GLM-5.3
  gpus: 8
  command: python3 -m sglang.launch_server --model-path zai-org/GLM-5.3 --tp 8 --dp 8 --enable-dp-attention
    --moe-a2a-backend deepep --mem-fraction-static 0.85 --max-running-requests 256 --host 0.0.0.0
    --port 30000
  store: true
- name: glm-5.3-bf16-two-nodes
  model: zai-org/GLM-5.3-BF16
  gpus: 8
  command: python3 -m sglang.launch_server --model-path zai-org/GLM-5.3-BF16 --tp 16 --nnodes 2 --node-rank
    0 --dist-init-addr NODE0_IP:20000 --speculative-algorithm EAGLE --speculative-num-steps 5 --speculative-eagle-topk
    1 --speculative-num-draft-tokens 6 --mem-fraction-static 0.85 --host 0.0.0.0 --port 30000
  store: true
- name: qwen3.5-397b-sglang
  model: Qwen/Qwen3.5-397B-A17B
  gpus: 8
  command: python3 -m sglang.launch_server --model-path Qwen/Qwen3.5-397B-A17B --tp 8 --reasoning-parser
    qwen3 --tool-call-parser qwen3_coder --speculative-algo NEXTN --speculative-num-steps 3 --speculative-eagle-topk
    1 --speculative-num-draft-tokens 4 --mem-fraction-static 0.8 --host 0.0.0.0 --port 30000
  store: true
- name: kimi-k2.6-sglang
  model: moonshotai/Kimi-K2.6
  gpus: 8
  command: python3 -m sglang.launch_server --model-path moonshotai/Kimi-K2.6 --tp 8 --trust-remote-code
    --host 0.0.0.0 --port 30000
  store: true
- name: glm-5.2-vllm
  model: zai-org/GLM-5.2-FP8
  gpus: 8
  command: vllm serve zai-org/GLM-5.2-FP8 --kv-cache-dtype fp8 --tensor-parallel-size 8 --speculative-config.method
    mtp --speculative-config.num_speculative_tokens 5 --tool-call-parser glm47 --reasoning-parser
    glm45 --enable-auto-tool-choice --served-model-name glm-5.2-fp8
  store: true
- name: deepseek-v3.2
  model: deepseek-ai/DeepSeek-V3.2
  gpus: 8
  command: vllm serve deepseek-ai/DeepSeek-V3.2 --tensor-parallel-size 8 --trust-remote-code --kernel-config.enable_flashinfer_autotune=False
    --tokenizer-mode deepseek_v32 --tool-call-parser deepseek_v32 --enable-auto-tool-choice --reasoning-parser
    deepseek_v3
  store: true
- name: deepseek-v4-flash
  model: deepseek-ai/DeepSeek-V4-Flash-0731
  gpus: 8
  command: vllm serve deepseek-ai/DeepSeek-V4-Flash-0731 --trust-remote-code --kv-cache-dtype fp8
    --block-size 256 --tensor-parallel-size 8 --tokenizer-mode deepseek_v4 --tool-call-parser deepseek_v4
    --enable-auto-tool-choice --reasoning-parser deepseek_v4 --reasoning-config '{"reasoning_parser":"deepseek_v4","reasoning_start_str":"","reasoning_end_str":""}'
- name: qwen3.5-397b-vllm
  model: Qwen/Qwen3.5-397B-A17B
  gpus: 8
  command: VLLM_DEEP_GEMM_WARMUP=skip VLLM_USE_DEEP_GEMM=0 VLLM_FLASHINFER_MOE_BACKEND=latency vllm
    serve Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --reasoning-parser qwen3 --enable-prefix-caching
  store: true
- name: nemotron-3-super
  model: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
  gpus: 4
  command: vllm serve nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16 --kv-cache-dtype fp8 --tensor-parallel-size
    4 --trust-remote-code --served-model-name nemotron --enable-auto-tool-choice --tool-call-parser
    qwen3_xml --reasoning-parser nemotron_v3
  store: true
- name: kimi-k2.6-vllm
  model: nvidia/Kimi-K2.6-NVFP4
  gpus: 4
  command: VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm vllm serve nvidia/Kimi-K2.6-NVFP4 --tensor-parallel-size
    4 --trust-remote-code --kv-cache-dtype fp8 --block-size 64 --gpu-memory-utilization 0.90 --attention-backend
    TOKENSPEED_MLA --attention-config '{"use_prefill_query_quantization":true}' --compilation-config
    '{"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["all"]}' --max-cudagraph-capture-size 2048
    --speculative-config '{"method":"eagle3","model":"lightseekorg/kimi-k2.6-eagle3-mla","num_speculative_tokens":4}'
  store: true
- name: qwen3-vl-235b
  model: Qwen/Qwen3-VL-235B-A22B-Instruct-FP8
  gpus: 8
  command: vllm serve Qwen/Qwen3-VL-235B-A22B-Instruct-FP8 --tensor-parallel-size 8 --mm-encoder-tp-mode
    data --enable-expert-parallel --async-scheduling
  store: true
- name: gpt-oss-120b
  model: openai/gpt-oss-120b
  gpus: 4
  command: vllm serve openai/gpt-oss-120b --tensor-parallel-size 4
  store: true
- name: llama-3.3-70b
  model: meta-llama/Llama-3.3-70B-Instruct
  gpus: 1
  command: VLLM_ROCM_USE_AITER=1 vllm serve meta-llama/Llama-3.3-70B-Instruct --tensor-parallel-size
    1 --disable-log-requests
  store: true
- name: llama-4-scout
  model: meta-llama/Llama-4-Scout-17B-16E-Instruct
  gpus: 8
  command: VLLM_ROCM_USE_AITER=1 vllm serve meta-llama/Llama-4-Scout-17B-16E-Instruct --tensor-parallel-size
    8 --max-num-seqs 64 --no-enable-prefix-caching --max-num-batched-tokens 16384 --max-model-len
    32000 --disable-log-requests
  store: true
- name: jina-embeddings-v5
  model: jinaai/jina-embeddings-v5-text-small-retrieval
  gpus: 1
  command: vllm serve jinaai/jina-embeddings-v5-text-small-retrieval --trust-remote-code --runner
    pooling --host 0.0.0.0 --port 8000
  store: true
