{{- if .Values.migrationJob.enabled }}
{{- $url := ternary .Values.database.urlSecret .Values.migrationJob.urlSecret (empty .Values.migrationJob.urlSecret.name) }}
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
          args: [migrate]
          env: {{- include "followd.env" (dict "root" . "own" (dict "FOLLOWD_DATABASE_URL" $url)) | trim | nindent 12 }}
          volumeMounts: {{ toJson .Values.extraVolumeMounts }}
      volumes: {{ toJson .Values.extraVolumes }}
{{- end }}
