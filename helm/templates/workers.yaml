{{- define "rollcage.worker" -}}
{{- $root := first . -}}
{{- $pool := last . -}}
{{- $model := $pool.frozenModel | default (get (include "rollcage.settings" $root | fromJson) "model.name") -}}
args:
  - rollcage
  - inference-worker
  - {{ printf "--model=%s" $model | quote }}
  {{- if $pool.frozenModel }}
  - --frozen
  {{- end }}
  - --grpc={{ include "rollcage.anyAddress" $root }}:50052
  - --http={{ include "rollcage.anyAddress" $root }}:9001
  - --advertise=$(POD_IP)
  - --log-format={{ $root.Values.logFormat }}
  - --drain-seconds={{ int $pool.drainSeconds }}
env:
  - name: POD_IP
    valueFrom:
      fieldRef: { fieldPath: status.podIP }
  {{- /* By name, so that a pod whose GPU is missing fails instead of crawling. */}}
  - name: ROLLCAGE_DEVICE
    value: {{ ternary "cuda" "cpu" $pool.gpu }}
  {{- /* A pod has its GPU to itself. */}}
  - { name: ROLLCAGE_MEMORY_SHARE, value: "1" }
  {{- include "rollcage.settingsEnv" (list $root "worker.kv_cache_mib" "worker.batch_tokens") | nindent 2 }}
  {{- include "rollcage.threadsEnv" (list $pool $pool.gpu) | nindent 2 }}
container:
  ports:
    - { name: grpc, containerPort: 50052 }
    - { name: http, containerPort: 9001 }
  {{- include "rollcage.probes" (list $root $pool.startSeconds) | nindent 2 }}
spec:
  terminationGracePeriodSeconds: {{ add $pool.drainSeconds 10 }}
{{- end -}}

{{- range $name, $given := .Values.workers }}
{{- $pool := mergeOverwrite (deepCopy $.Values.workerDefaults) (deepCopy $given) }}
{{- $component := printf "worker-%s" $name }}
{{- $own := include "rollcage.worker" (list $ $pool) | fromYaml }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "rollcage.metadata" (list $ $component) }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $pool.startSeconds 600 }}
  strategy:
    type: RollingUpdate
    {{- /* There may be no GPU to spare for a pod that starts before the old one ends. */}}
    rollingUpdate: { maxSurge: 0, maxUnavailable: 25% }
  selector:
    matchLabels: {{- include "rollcage.selector" (list $ $component) | nindent 6 }}
  template:
    {{- include "rollcage.pod" (dict "root" $ "component" $component "role" $pool "own" $own "gpus" (ternary 1 0 $pool.gpu)) | nindent 4 }}
{{- include "rollcage.service" (list $ $component (dict "grpc" 50052 "http" 9001) false) }}
{{- include "rollcage.disruptionBudget" (list $ $component $pool.disruptionBudget) }}

{{- with $pool.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "rollcage.metadata" (list $ $component) }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "rollcage.nameOf" (list $ $component) }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  behavior:
    {{- /* Load falls between steps, and a worker is slow to start. */}}
    scaleDown: { stabilizationWindowSeconds: 900 }
  metrics:
    {{- with .metrics }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - type: Pods
      pods:
        metric: { name: rollcage_worker_requests_in_flight }
        target: { type: AverageValue, averageValue: {{ quote .targetRequests }} }
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
