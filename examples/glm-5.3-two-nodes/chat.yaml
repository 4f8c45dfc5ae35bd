# GLM-5.3 in BF16 on SGLang, on two nodes of eight H200s, with its makers' flags. It needs the
# Secret glm-tenants, a ReadWriteMany claim named models, and the store in ../store.yaml.
apiVersion: kvseal.io/v1alpha1
kind: SecureInferenceDeployment
metadata:
  name: glm
spec:
  model:
    uri: hf://zai-org/GLM-5.3-BF16
    name: glm-5.3
    cacheClaimName: models
  engine:
    type: SGLang
    image: lmsysorg/sglang:v1.0.1
    nodes: 2
    resources:
      # For each node. Add its RDMA devices here, as ../../docs/scaling.md shows.
      limits: {nvidia.com/gpu: 8}
    args:
      - --tp-size=16
      - --mem-fraction-static=0.85
      - --speculative-algorithm=EAGLE
      - --speculative-num-steps=5
      - --speculative-eagle-topk=1
      - --speculative-num-draft-tokens=6
  identity:
    apiKeys: {secretName: glm-tenants}
  cache:
    store: {url: "redis://kv-store:6379"}
