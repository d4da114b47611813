{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "rollcage.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "rollcage.labels" (list . "") | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "rollcage.selector" (list . "") | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      scheme: {{ include "rollcage.scheme" . }}
      authorization:
        credentials: { name: {{ include "rollcage.guestSecret" . | default (include "rollcage.tokenSecret" .) | quote }}, key: token }
      {{- with .Values.tls.existingSecret }}
      tlsConfig:
        serverName: {{ quote $.Values.tls.serverName }}
        ca:
          secret: { name: {{ quote . }}, key: ca.crt }
      {{- end }}
      {{- /* The dashboard and the alerts in deploy/monitoring tell runs apart by it. */}}
      relabelings:
        - { action: replace, targetLabel: run, replacement: {{ include "rollcage.runId" . | quote }} }
{{- end }}
