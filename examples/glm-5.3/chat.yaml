# GLM-5.3 on SGLang, on one node of eight H200s, with its makers' flags for low latency.
# It needs the Secret glm-tenants, the claim models, and the store in ../store.yaml.
apiVersion: kvseal.io/v1alpha1
kind: SecureInferenceDeployment
metadata:
  name: glm
spec:
  model:
    uri: hf://zai-org/GLM-5.3
    name: glm-5.3
    cacheClaimName: models
  engine:
    type: SGLang
    image: lmsysorg/sglang:v1.0.1
    resources:
      limits: {nvidia.com/gpu: 8}
    args:
      - --tp-size=8
      - --mem-fraction-static=0.8
      # The draft is the model's own MTP layer, so it is measured with the weights.
      - --speculative-algorithm=EAGLE
      - --speculative-num-steps=5
      - --speculative-eagle-topk=1
      - --speculative-num-draft-tokens=6
      # For throughput, their flags are these, in place of all but the first:
      #   --attn-dp-size=8 --moe-a2a-backend=deepep --mem-fraction-static=0.85 --max-running-requests=256
  identity:
    apiKeys: {secretName: glm-tenants}
  cache:
    store: {url: "redis://kv-store:6379"}
