{{- define "kvseal.rules" -}}
# It patches a resource only to add and remove its finalizer.
- apiGroups: [kvseal.io]
  resources: [secureinferencedeployments]
  verbs: [get, list, watch, patch]
- apiGroups: [kvseal.io]
  resources: [cachepurges]
  verbs: [list, watch, create, delete]
- apiGroups: [kvseal.io]
  resources: [secureinferencedeployments/status, cachepurges/status]
  verbs: [update]
# It watches its own Secrets, by label, to mend a damaged keyring before a kubelet delivers it.
- apiGroups: [""]
  resources: [secrets, configmaps, services]
  verbs: [get, list, watch, create, update]
# It prunes its copies of the ConfigMaps that an engine mounts.
- apiGroups: [""]
  resources: [configmaps]
  verbs: [delete]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [apps]
  resources: [replicasets]
  verbs: [list, watch]
# The workers of a replica of several pods.
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [list, watch, create, delete]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [list, watch, create, delete]
# Patching an annotation makes a kubelet refresh a pod's keyring and policy at once.
# It deletes the leader of a replica that has lost a worker.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch, delete]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "kvseal.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (not (empty .namespace)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
rules: {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "kvseal.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{- $name := include "kvseal.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}

{{- range .Values.namespaces | default (list "") }}
{{ include "kvseal.grant" (dict "root" $ "name" $name "namespace" . "rules" (include "kvseal.rules" $)) }}
{{- end }}

{{- /* For the region label of the node that measures a model. */}}
{{- $nodes := "- {apiGroups: [''], resources: [nodes], verbs: [get]}" }}
{{ include "kvseal.grant" (dict "root" . "name" (print $name "-nodes") "rules" $nodes) }}

{{- $lease := "- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}" }}
{{ include "kvseal.grant" (dict "root" . "name" (print $name "-lease") "namespace" .Release.Namespace "rules" $lease) }}
