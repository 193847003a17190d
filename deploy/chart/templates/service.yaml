apiVersion: v1
kind: Service
metadata: {{- include "followd.metadata" (dict "root" .) | nindent 2 }}
spec:
  clusterIP: None
  # A replica without Postgres is not ready, and its metrics are how anyone learns of that.
  publishNotReadyAddresses: true
  selector: {{- include "followd.replicaLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 9464, targetPort: http}
