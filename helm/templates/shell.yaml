{{- define "rollcage.shell" -}}
{{- $saved := .Values.envHosts.persistence | default dict -}}
{{- $showsSaved := and $saved.enabled (include "rollcage.isShared" (list . $saved)) -}}
args: [sleep, infinity]
volumeMounts:
  - { name: runs, mountPath: /runs }
  {{- if $showsSaved }}
  - { name: saved, mountPath: /saved }
  {{- end }}
volumes:
  - name: runs
    {{- include "rollcage.volume" (list . "runs" .Values.run.persistence .Values.run.persistence.enabled) | nindent 4 }}
  {{- if $showsSaved }}
  - name: saved
    {{- include "rollcage.volume" (list . "saved" $saved true) | nindent 4 }}
  {{- end }}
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
