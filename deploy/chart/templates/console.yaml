{{- if (.Values.console).enabled }}
{{- $port := 9465 }}
{{- $labels := merge (dict "app.kubernetes.io/component" "console") (include "followd.releaseLabels" . | fromYaml) }}
{{- $env := dict
  "FOLLOWD_DATABASE_URL" .Values.database.urlSecret
  "FOLLOWD_CONSOLE_TOKEN" .Values.console.tokenSecret }}
{{- $secrets := dict }}
{{- if (.Values.database.passwordSecret).name }}
  {{- $_ := set $secrets "database" .Values.database.passwordSecret }}
  {{- $_ := set $env "FOLLOWD_DATABASE_PASSWORD_FILE" "/var/run/followd/database/password" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "followd.metadata" (dict "root" . "suffix" "-console") | nindent 2 }}
spec:
  # One, because the charts' history is in its memory.
  replicas: 1
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (deepCopy $labels) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      {{- include "followd.pod" . | nindent 6 }}
      containers:
        - {{- include "followd.container" . | nindent 10 }}
          args: [console, --listen, ":{{ $port }}"{{ if .Values.console.readOnly }}, --read-only{{ end }}]
          env: {{- include "followd.env" (dict "root" . "own" $env) | trim | nindent 12 }}
          ports:
            - {name: console, containerPort: {{ $port }}}
          # It stays ready while Postgres is away, so that its pages can say so.
          readinessProbe:
            httpGet: {path: /healthz, port: console}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: console}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- include "followd.secretMounts" $secrets | nindent 12 }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "followd.secretVolumes" $secrets | nindent 8 }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "followd.metadata" (dict "root" . "suffix" "-console") | nindent 2 }}
spec:
  selector: {{- toYaml $labels | nindent 4 }}
  ports:
    # The ServiceMonitor scrapes any port that is named `http`.
    - {name: console, port: {{ $port }}, targetPort: console}
{{- end }}
