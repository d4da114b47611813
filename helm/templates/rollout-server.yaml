{{- define "rollcage.rolloutServer" -}}
{{- $runs := .Values.run.persistence -}}
{{- $showsRuns := and $runs.enabled (eq $runs.accessMode "ReadWriteMany") -}}
args:
  - rollcage
  - rollout-server
  - --grpc={{ include "rollcage.anyAddress" . }}:50051
  - --http={{ include "rollcage.anyAddress" . }}:8000
  - --log-format={{ .Values.logFormat }}
  - --namespace={{ include "rollcage.runId" . }}
  - --drain-seconds=20
  - --data=/var/lib/rollcage
  {{- if .Values.objectStore.url }}
  - {{ printf "--weights=%s/weights" (include "rollcage.objects" .) | quote }}
  {{- end }}
  {{- if $showsRuns }}
  - --runs=/runs
  {{- end }}
env:
  {{- with .Values.redis.externalSecret }}
  - name: ROLLCAGE_REDIS
    valueFrom:
      secretKeyRef: { name: {{ quote . }}, key: url }
  {{- else }}
  - name: REDIS_PASSWORD
    valueFrom:
      secretKeyRef: { name: {{ include "rollcage.redisSecret" . | quote }}, key: password }
  - name: ROLLCAGE_REDIS
    value: redis://:$(REDIS_PASSWORD)@{{ include "rollcage.nameOf" (list . "redis") }}:6379
  {{- end }}
  {{- include "rollcage.settingsEnv" (list . "queue.budget_mib" "queue.rollout_timeout_seconds" "queue.silence_seconds") | nindent 2 }}
container:
  ports:
    - { name: grpc, containerPort: 50051 }
    - { name: http, containerPort: 8000 }
  {{- include "rollcage.probes" (list . 300) | nindent 2 }}
  lifecycle:
    {{- /* Until the Service has stopped sending connections here. */}}
    preStop:
      sleep: { seconds: 5 }
volumeMounts:
  - { name: weights, mountPath: /var/lib/rollcage }
  {{- if $showsRuns }}
  - { name: runs, mountPath: /runs, readOnly: true }
  {{- end }}
volumes:
  - name: weights
    {{- include "rollcage.volume" (list . "weights" .Values.rolloutServer.persistence (not .Values.objectStore.url)) | nindent 4 }}
  {{- if $showsRuns }}
  - name: runs
    {{- include "rollcage.volume" (list . "runs" $runs true) | nindent 4 }}
  {{- end }}
{{- end -}}

{{- $role := .Values.rolloutServer -}}
{{- $own := include "rollcage.rolloutServer" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
{{ include "rollcage.metadata" (list . "rollout-server") }}
spec:
  replicas: {{ int $role.replicas }}
  strategy:
    type: RollingUpdate
    {{- /* A volume of weights can be on only one node, so the old pod goes first. */}}
    rollingUpdate: {{ if .Values.objectStore.url }}{ maxSurge: 1, maxUnavailable: 0 }{{ else }}{ maxSurge: 0, maxUnavailable: 1 }{{ end }}
  selector:
    matchLabels: {{- include "rollcage.selector" (list . "rollout-server") | nindent 6 }}
  template:
    {{- include "rollcage.pod" (dict "root" . "component" "rollout-server" "role" $role "own" $own "usesStore" true) | nindent 4 }}
{{- include "rollcage.service" (list . "rollout-server" (dict "grpc" 50051 "http" 8000) false) }}
{{- include "rollcage.disruptionBudget" (list . "rollout-server" $role.disruptionBudget) }}
{{- if not .Values.objectStore.url }}
{{- include "rollcage.claim" (list . "weights" $role.persistence) }}
{{- end }}
