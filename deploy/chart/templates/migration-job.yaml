{{- if .Values.migrationJob.enabled }}
{{- $login := ternary .Values.database .Values.migrationJob (empty .Values.migrationJob.urlSecret.name) }}
{{- $password := ternary $login.passwordSecret .Values.migrationJob.passwordSecret (empty (.Values.migrationJob.passwordSecret).name) }}
{{- $env := dict "FOLLOWD_DATABASE_URL" $login.urlSecret }}
{{- $secrets := dict }}
{{- if ($password).name }}
  {{- $_ := set $secrets "database" $password }}
  {{- $_ := set $env "FOLLOWD_DATABASE_PASSWORD_FILE" "/var/run/followd/database/password" }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "followd.metadata" (dict "root" . "suffix" "-migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    # A failed Job stays, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  activeDeadlineSeconds: {{ int .Values.migrationJob.timeoutSeconds }}
  template:
    metadata:
      labels: {{- merge (dict "app.kubernetes.io/component" "migration") (include "followd.releaseLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      {{- include "followd.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{- include "followd.container" . | nindent 10 }}
          args: [migrate{{ with .Values.migrationJob.app }}, "--app", {{ quote . }}{{ end }}]
          env: {{- include "followd.env" (dict "root" . "own" $env) | trim | nindent 12 }}
          volumeMounts:
            {{- include "followd.secretMounts" $secrets | nindent 12 }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- include "followd.secretVolumes" $secrets | nindent 8 }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
