# A stock vLLM, as teams run it today: kubectl kvseal import examples/migration/vllm.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
  namespace: llm
spec:
  replicas: 3
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      hostIPC: true
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          command: [/bin/sh, -c]
          args:
            - |
              vllm serve meta-llama/Llama-3.3-70B-Instruct \
                --served-model-name llama --port 8000 --api-key "$API_KEY" \
                --tensor-parallel-size 2 --max-model-len $MAX_LEN \
                --chat-template /templates/chat.jinja \
                --enable-lora --lora-modules legal=/adapters/legal \
                --enable-log-requests
          env:
            - {name: MAX_LEN, value: "32768"}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: hub, key: HF_TOKEN}}
            - name: API_KEY
              valueFrom: {secretKeyRef: {name: vllm, key: key}}
          resources:
            limits: {nvidia.com/gpu: 2, memory: 64Gi}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          volumeMounts:
            - {name: cache, mountPath: /root/.cache/huggingface}
            - {name: adapters, mountPath: /adapters}
            - {name: templates, mountPath: /templates}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: hub-cache}}
        - {name: adapters, persistentVolumeClaim: {claimName: adapters}}
        - {name: templates, configMap: {name: templates}}
        - {name: shm, emptyDir: {medium: Memory}}
