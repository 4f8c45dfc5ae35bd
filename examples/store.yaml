# A Redis for trying things. kvseal does not trust its store, which holds only sealed entries.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kv-store
spec:
  selector:
    matchLabels: {app: kv-store}
  template:
    metadata:
      labels: {app: kv-store}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999  # leave this line out on OpenShift
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8
          command: [redis-server]
          args: [--save, "", --protected-mode, "no", --maxmemory, 1gb, --maxmemory-policy, volatile-ttl]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: kv-store
spec:
  selector: {app: kv-store}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
