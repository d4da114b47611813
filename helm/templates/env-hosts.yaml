{{- define "rollcage.envHost" -}}
{{- $saved := .Values.envHosts.persistence | default dict -}}
{{- /* Hosts on several nodes cannot safely append to one file, so each then has a folder of its own. */ -}}
{{- $hasOwnFolder := and $saved.enabled (eq $saved.accessMode "ReadWriteMany") -}}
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
env:
  {{- if $hasOwnFolder }}
  - name: POD_NAME
    valueFrom:
      fieldRef: { fieldPath: metadata.name }
  {{- end }}
volumeMounts:
  {{- if $saved.enabled }}
  - name: saved
    mountPath: /saved
    {{- if $hasOwnFolder }}
    subPathExpr: $(POD_NAME)
    {{- end }}
  {{- end }}
  {{- if .Values.envHosts.mountRuns }}
  - { name: runs, mountPath: /runs, readOnly: true }
  {{- end }}
volumes:
  {{- if $saved.enabled }}
  - name: saved
    {{- include "rollcage.volume" (list . "saved" $saved true) | nindent 4 }}
  {{- end }}
  {{- if .Values.envHosts.mountRuns }}
  {{- include "rollcage.runsToRead" (list . "envHosts") | nindent 2 }}
  {{- end }}
{{- end -}}

{{- $role := .Values.envHosts -}}
{{- $own := include "rollcage.envHost" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
{{ include "rollcage.metadata" (list . "env-host") }}
spec:
  replicas: {{ int $role.replicas }}
  {{- if and ($role.persistence).enabled (not (include "rollcage.isShared" (list . $role.persistence))) }}
  strategy:
    type: RollingUpdate
    {{- /* The claim can be on only one node, so the old pod goes first. */}}
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  {{- end }}
  selector:
    matchLabels: {{- include "rollcage.selector" (list . "env-host") | nindent 6 }}
  template:
    {{- include "rollcage.pod" (dict "root" . "component" "env-host" "role" $role "own" $own) | nindent 4 }}
{{- include "rollcage.service" (list . "env-host" (dict "http" 9002) true) }}
{{- include "rollcage.disruptionBudget" (list . "env-host" $role.disruptionBudget) }}
{{- if ($role.persistence).enabled }}
{{- include "rollcage.claim" (list . "saved" $role.persistence) }}
{{- end }}
