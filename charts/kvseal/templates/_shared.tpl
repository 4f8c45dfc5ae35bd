{{- define "kvseal.name" -}}
{{ printf "%s-operator" .Release.Name | trunc 63 }}
{{- end }}

{{- define "kvseal.selector" -}}
app.kubernetes.io/name: kvseal-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvseal.image" -}}
{{ required "set image.repository to where you pushed kvseal's image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- /* Not empty if the cluster assigns user ids. With --reuse-values, the value may be missing. */}}
{{- define "kvseal.assignedUserIds" -}}
{{- if kindIs "bool" .Values.assignedUserIds }}
{{- ternary "yes" "" .Values.assignedUserIds }}
{{- else }}
{{- ternary "yes" "" (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
{{- end }}
{{- end }}

{{- define "kvseal.podSecurity" -}}
runAsNonRoot: true
{{- if not (include "kvseal.assignedUserIds" .) }}
runAsUser: 65532
runAsGroup: 65532
{{- end }}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kvseal.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "kvseal.pullSecrets" -}}
{{- range .Values.image.pullSecrets }}
- name: {{ . | quote }}
{{- end }}
{{- end }}
