# A model with linear attention, on vLLM. Its recurrent state is kept apart, zeroed and stored as KV
# is. It needs the Secret of ../chat.yaml and the store of ../store.yaml.
apiVersion: kvseal.io/v1alpha1
kind: SecureInferenceDeployment
metadata:
  name: chat
spec:
  model:
    uri: hf://Qwen/Qwen3.5-35B-A3B
    name: chat
  engine:
    image: vllm/vllm-openai:v0.35.0
    args:
      - --tensor-parallel-size=2
      - --reasoning-parser=qwen3
      # A hit is a whole number of blocks, and vLLM makes a hybrid's block hundreds of tokens long.
      - --enable-prefix-caching
      # Optional: the draft head that is among the model's own weights.
      - --spec-method=mtp
      - --spec-tokens=2
    resources:
      limits: {nvidia.com/gpu: 2}
  identity:
    apiKeys: {secretName: chat-tenants}
  cache:
    store: {url: "redis://kv-store:6379"}
