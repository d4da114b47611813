{{- define "rollcage.envHost" -}}
args:
  - rollcage
  - env-host
  - --http={{ include "rollcage.anyAddress" . }}:9002
  - --log-format={{ .Values.logFormat }}
  - --drain-seconds={{ int .Values.envHosts.drainSeconds }}
container:
  ports:
    - { name: http, containerPort: 9002 }
  {{- include "rollcage.probes" (list . 300) | nindent 2 }}
spec:
  terminationGracePeriodSeconds: {{ add .Values.envHosts.drainSeconds 10 }}
{{- end -}}

{{- $role := .Values.envHosts -}}
{{- $own := include "rollcage.envHost" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
{{ include "rollcage.metadata" (list . "env-host") }}
spec:
  replicas: {{ int $role.replicas }}
  selector:
    matchLabels: {{- include "rollcage.selector" (list . "env-host") | nindent 6 }}
  template:
    {{- include "rollcage.pod" (dict "root" . "component" "env-host" "role" $role "own" $own) | nindent 4 }}
{{- include "rollcage.service" (list . "env-host" (dict "http" 9002) true) }}
{{- include "rollcage.disruptionBudget" (list . "env-host" $role.disruptionBudget) }}
