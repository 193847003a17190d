{{- $port := 9464 }}
{{- $env := dict
  "FOLLOWD_DATABASE_URL" .Values.database.urlSecret
  "FOLLOWD_LISTEN" (print ":" $port)
  "FOLLOWD_MIGRATE" (not .Values.migrationJob.enabled)
  "FOLLOWD_SHUTDOWN_TIMEOUT" (print (int .Values.shutdownTimeoutSeconds) "s") }}
{{- $tokens := dict }}
{{- range $name, $source := pick .Values "wamp" "wardrik" }}
  {{- if $source.api }}
    {{- $_ := set $env (print (upper $name) "_API") $source.api }}
    {{- if $source.tokenSecret.name }}
      {{- $_ := set $tokens $name $source.tokenSecret }}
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
            {{- range $name, $_ := $tokens }}
            # A whole folder, because a subPath mount never sees a rotated Secret.
            - {name: {{ $name }}-token, mountPath: /var/run/followd/{{ $name }}, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range $name, $secret := $tokens }}
        - name: {{ $name }}-token
          secret:
            secretName: {{ quote $secret.name }}
            items: [{key: {{ quote $secret.key }}, path: token}]
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
