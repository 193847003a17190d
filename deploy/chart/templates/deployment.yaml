{{- $port := 9464 }}
{{- $env := dict
  "FOLLOWD_DATABASE_URL" .Values.database.urlSecret
  "FOLLOWD_LISTEN" (print ":" $port)
  "FOLLOWD_MIGRATE" (not .Values.migrationJob.enabled)
  "FOLLOWD_SHUTDOWN_TIMEOUT" (print (int .Values.shutdownTimeoutSeconds) "s") }}
{{- $secrets := dict }}
{{- if (.Values.database.passwordSecret).name }}
  {{- $_ := set $secrets "database" .Values.database.passwordSecret }}
  {{- $_ := set $env "FOLLOWD_DATABASE_PASSWORD_FILE" "/var/run/followd/database/password" }}
{{- end }}
{{- range $name, $source := pick .Values "wamp" "wardrik" }}
  {{- if $source.api }}
    {{- $_ := set $env (print (upper $name) "_API") $source.api }}
    {{- if ($source.installationsSecret).name }}
      {{- $_ := set $secrets $name $source.installationsSecret }}
      {{- $_ := set $env "WAMP_TOKEN_DIR" "/var/run/followd/wamp" }}
    {{- else if $source.tokenSecret.name }}
      {{- $_ := set $secrets $name $source.tokenSecret }}
      {{- $_ := set $env (print (upper $name) "_TOKEN_FILE") (printf "/var/run/followd/%s/token" $name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if .Values.webhook.enabled }}
  {{- $_ := set $env "FOLLOWD_WEBHOOK_URL" .Values.webhook.urlSecret }}
  {{- $_ := set $env "FOLLOWD_WEBHOOK_SECRET" .Values.webhook.signingSecret }}
  {{- $_ := set $env "FOLLOWD_WEBHOOK_TYPES" (join "," .Values.webhook.types) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "followd.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "followd.replicaLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "followd.replicaLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      {{- include "followd.pod" . | nindent 6 }}
      # After the drain come giving up the lease and the App's lifespan.
      terminationGracePeriodSeconds: {{ add .Values.shutdownTimeoutSeconds 20 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "followd.replicaLabels" . | nindent 14 }}
      containers:
        - {{- include "followd.container" . | nindent 10 }}
          {{- with .Values.args }}
          args: {{ toJson . }}
          {{- end }}
          env: {{- include "followd.env" (dict "root" . "own" $env) | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ $port }}}
          # Not /readyz: a restart does not bring Postgres back, and would cut a migration short.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- include "followd.secretMounts" $secrets | nindent 12 }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "followd.secretVolumes" $secrets | nindent 8 }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
