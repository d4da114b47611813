{{- define "rollcage.shell" -}}
args: [sleep, infinity]
volumeMounts:
  - { name: runs, mountPath: /runs }
volumes:
  - name: runs
    {{- include "rollcage.volume" (list . "runs" .Values.run.persistence .Values.run.persistence.enabled) | nindent 4 }}
{{- end -}}

{{- if .Values.shell.enabled -}}
{{- $own := include "rollcage.shell" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
{{ include "rollcage.metadata" (list . "shell") }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "rollcage.selector" (list . "shell") | nindent 6 }}
  template:
    {{- include "rollcage.pod" (dict "root" . "component" "shell" "role" .Values.shell "own" $own) | nindent 4 }}
{{- end }}
