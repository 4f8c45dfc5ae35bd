{{- $name := include "kvseal.name" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "kvseal.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvseal.selector" . | nindent 8 }}
      annotations:
        kvseal.io/ca-bundle-sha256: {{ sha256sum .Values.caBundle | quote }}
    spec:
      serviceAccountName: {{ $name }}
      securityContext: {{- include "kvseal.podSecurity" . | nindent 8 }}
      imagePullSecrets: {{- include "kvseal.pullSecrets" . | default "[]" | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kvseal.selector" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ include "kvseal.image" . | quote }}
          command: [kvseal-operator]
          args:
            - {{ print "--runtime-image=" (include "kvseal.image" .) | quote }}
            - --lease={{ .Release.Namespace }}/{{ $name }}
            - --port=8080
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- range .Values.image.pullSecrets }}
            - --pull-secret={{ . }}
            {{- end }}
            {{- if include "kvseal.assignedUserIds" . }}
            - --assigned-user-ids
            {{- end }}
            {{- if .Values.proxy.url }}
            - {{ print "--https-proxy=" .Values.proxy.url | quote }}
            - {{ print "--no-proxy=" .Values.proxy.noProxy | quote }}
            {{- end }}
            {{- if .Values.caBundle }}
            - --ca-bundle=/etc/kvseal/ca.crt
          volumeMounts:
            - {name: ca, mountPath: /etc/kvseal}
            {{- end }}
          env:
            # For /metrics. It is random, Prometheus knows it, and no render of the chart changes it.
            - name: KVSEAL_ADMIN_TOKEN
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- include "kvseal.containerSecurity" . | nindent 12 }}
{{- if .Values.caBundle }}
      volumes:
        - name: ca
          configMap: {name: {{ $name }}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
data:
  ca.crt: {{ .Values.caBundle | quote }}
{{- end }}
