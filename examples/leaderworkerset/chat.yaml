# The gate and kvseal's launcher in a LeaderWorkerSet of two pods a replica, with no
# kvseal operator. docs/install.md makes the two Secrets, and says what is now yours to do.
apiVersion: v1
kind: ConfigMap
metadata:
  name: chat-policy
data:
  policy.json: '{"version": 1, "ttl": 600, "epoch": 900, "generation": 0}'
---
# The ranks' ports ask for no key. This opens them to this set's pods alone, and the gate's to all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: chat
spec:
  podSelector: &ours {matchLabels: {leaderworkerset.sigs.k8s.io/name: chat}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: *ours}]
    - ports: [{port: 8000}, {port: 8001}]
---
apiVersion: v1
kind: Service
metadata:
  name: chat-gate # LeaderWorkerSet takes the name `chat` for a headless Service of its own
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: chat
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata:
  name: chat-replicas # gates find one another by it, and route each conversation to its cache
spec:
  clusterIP: None
  selector:
    leaderworkerset.sigs.k8s.io/name: chat
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports: [{name: replicas, port: 8002}]
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: chat
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      spec:
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 330
        securityContext: &user {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532}
        initContainers: &prepare
          - name: inject
            image: &kvseal registry.example.com/kvseal:0.1.0
            command: [kvseal, inject, /kvseal/runtime]
            volumeMounts: [{name: runtime, mountPath: /kvseal/runtime}]
          - name: fetch
            image: *kvseal
            command: [kvseal, fetch, "hf://HuggingFaceTB/SmolLM2-135M-Instruct", /kvseal/model]
            env: [{name: HOME, value: /tmp}]
            volumeMounts: [{name: model, mountPath: /kvseal/model}]
        containers:
          - name: gate
            image: *kvseal
            command: [kvseal, gate, "--host=::", --port=8000, --admin-port=8001]
            args:
              - --engine-socket=/kvseal/socket/engine.sock
              - --api-keys=/kvseal/tenants
              - --siblings=chat-replicas
            env: &stamps
              - {name: KVSEAL_MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct}
              # Put what `kvseal fingerprint` prints for your copy. The engine serves no other.
              - name: KVSEAL_WEIGHTS_SHA256
                value: 8a8407517ea27f4240e1f14e25e6e97aaf444c2c74984a88254c49a02fcdc341
              - name: KVSEAL_TOKENIZER_SHA256
                value: e09f04cd2dbc85ff17ca05f5d14ec800e69dbd32aa0229976210033212c408d1
              # Give it a new value with each change of the engine's image or flags.
              - {name: KVSEAL_REVISION, value: chat-1}
              - {name: KVSEAL_REGION, value: none}
              - {name: KVSEAL_STORE_PREFIX, value: chat}
              - {name: KVSEAL_KEYRING, value: /kvseal/keys/keyring.json}
              - {name: KVSEAL_POLICY, value: /kvseal/policy/policy.json}
              - {name: KVSEAL_POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              # LeaderWorkerSet sets these three in every container.
              - {name: KVSEAL_NODES, value: $(LWS_GROUP_SIZE)}
              - {name: KVSEAL_NODE_RANK, value: $(LWS_WORKER_INDEX)}
              - {name: KVSEAL_LEADER, value: $(LWS_LEADER_ADDRESS)}
              - {name: HOME, value: /tmp}
              - {name: USER, value: kvseal}
            ports: [{name: http, containerPort: 8000, protocol: TCP}]
            resources:
              requests: {cpu: 100m, memory: 256Mi}
              limits: {cpu: "2", memory: 2Gi}
            readinessProbe:
              httpGet: {path: /readyz, port: 8001}
              periodSeconds: 1
              timeoutSeconds: 5
              failureThreshold: 1
            volumeMounts:
              - {name: socket, mountPath: /kvseal/socket}
              - {name: keys, mountPath: /kvseal/keys, readOnly: true}
              - {name: policy, mountPath: /kvseal/policy, readOnly: true}
              - {name: tenants, mountPath: /kvseal/tenants, readOnly: true}
          - &engine
            name: engine
            image: vllm/vllm-openai:v0.35.0
            command: [env, PYTHONPATH=/kvseal/runtime, python3, -m, kvseal.engines.vllm]
            args:
              - --model-dir=/kvseal/model
              - --socket=/kvseal/socket/engine.sock
              - --
              - --pipeline-parallel-size=2
            env: *stamps
            resources:
              limits: {nvidia.com/gpu: "1"}
            # The engine must outlast the requests that the gate is still relaying.
            lifecycle: {preStop: {httpGet: {path: /drained, port: 8001}}}
            volumeMounts:
              - {name: socket, mountPath: /kvseal/socket}
              - {name: keys, mountPath: /kvseal/keys, readOnly: true}
              - {name: policy, mountPath: /kvseal/policy, readOnly: true}
              - {name: runtime, mountPath: /kvseal/runtime, readOnly: true}
              - {name: model, mountPath: /kvseal/model, readOnly: true}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: runtime, emptyDir: {}}
          - {name: model, emptyDir: {}}
          - {name: socket, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory}}
          - {name: keys, secret: {secretName: chat-keyring}}
          - {name: tenants, secret: {secretName: chat-tenants}}
          - {name: policy, configMap: {name: chat-policy}}
    workerTemplate:
      spec:
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 330
        securityContext: *user
        initContainers: *prepare
        containers:
          - <<: *engine
            readinessProbe: {tcpSocket: {port: 29402}}
            # It works on until its leader has drained.
            lifecycle: {preStop: {httpGet: {path: /drained, port: 29402}}}
        volumes:
          - {name: runtime, emptyDir: {}}
          - {name: model, emptyDir: {}}
          - {name: socket, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory}}
          - {name: keys, secret: {secretName: chat-keyring}}
          - {name: policy, configMap: {name: chat-policy}}
