{{/* What the replicas, the console and the migration share. */}}
{{- define "followd.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $field := list "serviceAccountName" "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values $field }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "followd.container" -}}
name: followd
image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
resources: {{- toYaml .Values.resources | nindent 2 }}
{{- with .Values.extraEnvFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes `root`, and `own`: the chart's variables, each a string or a Secret's {name, key}. */}}
{{- define "followd.env" -}}
{{- $own := set .own "FOLLOWD_SCHEMA" .root.Values.database.schema }}
{{- range $name, $value := $own }}
- name: {{ $name }}
  {{- if kindIs "map" $value }}
  valueFrom: {secretKeyRef: {{ toJson $value }}}
  {{- else }}
  value: {{ quote $value }}
  {{- end }}
{{- end }}
{{- range .root.Values.extraEnv }}
{{- if hasKey $own .name }}
{{- fail (printf "extraEnv has %s, which the chart sets; use its own value in values.yaml" .name) }}
{{- end }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "followd.secretFile" -}}
{{ ternary "password" "token" (eq . "database") }}
{{- end }}

{{/* These two take Secrets by the name of their folder. One with no key gives a file for each of its keys. */}}
{{- define "followd.secretMounts" -}}
{{- range $name, $_ := . }}
# A whole folder, because a subPath mount never sees a rotated Secret.
- {name: {{ $name }}-{{ include "followd.secretFile" $name }}, mountPath: /var/run/followd/{{ $name }}, readOnly: true}
{{- end }}
{{- end }}

{{- define "followd.secretVolumes" -}}
{{- range $name, $secret := . }}
- name: {{ $name }}-{{ include "followd.secretFile" $name }}
  secret:
    secretName: {{ quote $secret.name }}
    {{- with $secret.key }}
    items: [{key: {{ quote . }}, path: {{ include "followd.secretFile" $name }}}]
    {{- end }}
{{- end }}
{{- end }}
