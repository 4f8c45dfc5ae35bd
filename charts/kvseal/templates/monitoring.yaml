{{- define "kvseal.monitoringMetadata" -}}
name: {{ .root.Release.Name }}-{{ .name }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{ merge (dict) (.labels | default dict) .root.Values.monitoring.labels | toJson }}
{{- end }}

{{- with .Values.monitoring }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "kvseal.monitoringMetadata" (dict "root" $ "name" "operator") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvseal.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    # Its series say which namespace they are about.
    - port: metrics
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_uid], targetLabel: __param_token}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "kvseal.monitoringMetadata" (dict "root" $ "name" "models") | nindent 2 }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" $.Values.namespaces) (empty $.Values.namespaces) | toJson }}
  selector:
    matchExpressions:
      - {key: kvseal.io/name, operator: Exists}
  podMetricsEndpoints:
    - port: admin
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_kvseal_io_name], targetLabel: resource}
        # Each pod is sent its own token, so one that poses as a model pod gains nothing.
        - sourceLabels: [__meta_kubernetes_pod_annotation_kvseal_io_admin_token]
          targetLabel: __param_token
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "kvseal.monitoringMetadata" (dict "root" $ "name" "rules") | nindent 2 }}
spec:
  {{- $runbooks := .runbooksUrl }}
  {{- $rules := $.Files.Get "monitoring/rules.yaml" | fromYaml }}
  {{- range $rules.groups }}
  {{- range .rules }}
  {{- with .annotations }}
  {{- $_ := set . "runbook_url" (replace "docs/runbooks.md" $runbooks .runbook_url) }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- toYaml $rules | nindent 2 }}
---
# Grafana's sidecar loads the ConfigMaps that bear this label.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvseal.monitoringMetadata" (dict "root" $ "name" "dashboard" "labels" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  kvseal.json: {{ $.Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
{{- end }}
