{{/* Short enough to take a suffix and still be a label's value. */}}
{{- define "followd.name" -}}
{{- ternary .Release.Name (print .Release.Name "-followd") (contains "followd" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "followd.releaseLabels" -}}
app.kubernetes.io/name: followd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The component keeps the migration's pod out of the Service and the disruption budget. */}}
{{- define "followd.replicaLabels" -}}
{{ include "followd.releaseLabels" . }}
app.kubernetes.io/component: replica
{{- end }}

{{/* Takes `root`, and optionally `suffix` and `labels`. */}}
{{- define "followd.metadata" -}}
name: {{ include "followd.name" .root }}{{ .suffix }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "followd.releaseLabels" .root | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  helm.sh/chart: {{ .root.Chart.Name }}-{{ .root.Chart.Version }}
  {{- with .labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
