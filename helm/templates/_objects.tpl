{{/* (list ROOT COMPONENT PORTS IS_HEADLESS), where PORTS is a dict of names and numbers. */}}
{{- define "rollcage.service" }}
---
apiVersion: v1
kind: Service
{{ include "rollcage.metadata" (slice . 0 2) }}
spec:
  {{- if last . }}
  clusterIP: None
  publishNotReadyAddresses: true
  {{- end }}
  selector: {{- include "rollcage.selector" (slice . 0 2) | nindent 4 }}
  ports:
    {{- range $name, $port := index . 2 }}
    - { name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }} }
    {{- end }}
{{- end }}

{{/* (list ROOT COMPONENT BUDGET) */}}
{{- define "rollcage.disruptionBudget" }}
{{- with last . }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "rollcage.metadata" (initial $) }}
spec:
  {{- /* The defaults have maxUnavailable, and a budget may have only one of the two. */}}
  {{- pick . (ternary "minAvailable" "maxUnavailable" (hasKey . "minAvailable")) | toYaml | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "rollcage.selector" (initial $) | nindent 6 }}
{{- end }}
{{- end }}

{{/* (list ROOT COMPONENT PERSISTENCE). The claim outlives the release, as Redis's does. */}}
{{- define "rollcage.claim" }}
{{- $persistence := last . }}
{{- if not $persistence.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "rollcage.metadata" (initial .) }}
  annotations:
    helm.sh/resource-policy: keep
spec: {{- include "rollcage.claimSpec" $persistence | nindent 2 }}
{{- end }}
{{- end }}

{{- define "rollcage.claimSpec" -}}
accessModes: [{{ .accessMode | default "ReadWriteOnce" }}]
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests:
    storage: {{ quote .size }}
{{- end -}}
