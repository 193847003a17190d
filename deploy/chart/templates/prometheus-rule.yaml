{{- if .Values.prometheusRule.enabled }}
{{- $values := .Values.prometheusRule }}
{{- /* The Operator names the job after the Service. */}}
{{- $scope := printf "job=%q, namespace=%q" (include "followd.name" .) .Release.Namespace }}
{{- $group := (.Files.Get "alerts.yaml" | replace `job="followd"` $scope | fromYaml).groups | first }}
{{- $names := list }}
{{- $rules := list }}
{{- range $group.rules }}
  {{- $names = append $names .alert }}
  {{- $_ := set .annotations "runbook_url" (replace "docs/runbook.md" $values.runbookUrl .annotations.runbook_url) }}
  {{- if not (has .alert $values.disabled) }}
    {{- $rules = append $rules (mergeOverwrite . (get $values.overrides .alert | default dict)) }}
  {{- end }}
{{- end }}
{{- range concat $values.disabled (keys $values.overrides) }}
  {{- if not (has . $names) }}
    {{- fail (printf "prometheusRule names %s, but the alerts are: %s" . (join ", " $names)) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "followd.metadata" (dict "root" . "labels" $values.labels) | nindent 2 }}
spec:
  groups: {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
