{{- define "rollcage.worker" -}}
{{- $root := first . -}}
{{- $name := index . 1 -}}
{{- $pool := last . -}}
{{- range $key := list "adapter" "poolName" -}}
{{- if and (get $pool $key) (not $pool.frozenModel) -}}
{{- fail (printf "workers.%s.%s is for a frozen pool; set its frozenModel. The policy's weights come from the trainer" $name $key) -}}
{{- end -}}
{{- end -}}
{{- /* The recipe speaks of the policy, and a frozen model may be of any other size or kind. */ -}}
{{- $settings := ternary dict (include "rollcage.settings" $root | fromJson) (not (empty $pool.frozenModel)) -}}
{{- $model := $pool.frozenModel | default (get $settings "model.name") -}}
{{- $template := get $settings "model.chat_template" -}}
{{- $givenMounts := concat ($root.Values.allPods.volumeMounts | default list) ($pool.volumeMounts | default list) -}}
{{- $readsRuns := $pool.mountRuns -}}
{{- range list $model $pool.adapter $template | compact -}}
{{- if and (hasPrefix "/runs/" .) (not (include "rollcage.mountOf" (list . $givenMounts) | fromJson)) -}}
{{- $readsRuns = true -}}
{{- end -}}
{{- end -}}
args:
  - rollcage
  - inference-worker
  - {{ printf "--model=%s" $model | quote }}
  {{- if $pool.frozenModel }}
  - --frozen
  {{- end }}
  {{- with $pool.adapter }}
  - {{ printf "--adapter=%s" . | quote }}
  {{- end }}
  {{- with $pool.poolName }}
  - {{ printf "--pool=%s" . | quote }}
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
  - { name: ROLLCAGE_MEMORY_SHARE, value: {{ $pool.memoryShare | default 1 | quote }} }
  {{- if not $pool.frozenModel }}
  {{- include "rollcage.settingsEnv" (list $root "worker.kv_cache_mib" "worker.batch_tokens") | nindent 2 }}
  {{- if include "rollcage.keepsUntrained" $root }}
  - { name: ROLLCAGE_KEEP_UNTRAINED, value: "true" }
  {{- end }}
  {{- end }}
  {{- /* These come later, and so replace the recipe's. */}}
  {{- with $pool.kvCacheMib }}
  - { name: ROLLCAGE_KV_CACHE_MIB, value: {{ int . | quote }} }
  {{- end }}
  {{- with $pool.batchTokens }}
  - { name: ROLLCAGE_BATCH_TOKENS, value: {{ int . | quote }} }
  {{- end }}
  {{- with get $settings "model.quantize" }}
  - { name: ROLLCAGE_QUANTIZE, value: {{ quote . }} }
  {{- end }}
  {{- with $template }}
  - { name: ROLLCAGE_CHAT_TEMPLATE, value: {{ quote . }} }
  {{- end }}
  {{- include "rollcage.threadsEnv" (list $pool $pool.gpu) | nindent 2 }}
container:
  ports:
    - { name: grpc, containerPort: 50052 }
    - { name: http, containerPort: 9001 }
  {{- include "rollcage.probes" (list $root $pool.startSeconds) | nindent 2 }}
spec:
  terminationGracePeriodSeconds: {{ add $pool.drainSeconds 10 }}
{{- if $readsRuns }}
volumeMounts:
  - { name: runs, mountPath: /runs, readOnly: true }
volumes: {{- include "rollcage.runsToRead" (list $root (printf "workers.%s" $name)) | nindent 2 }}
{{- end }}
{{- end -}}

{{- range $name, $given := .Values.workers }}
{{- $pool := mergeOverwrite (deepCopy $.Values.workerDefaults) (deepCopy $given) }}
{{- $component := printf "worker-%s" $name }}
{{- $own := include "rollcage.worker" (list $ $name $pool) | fromYaml }}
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
    {{- include "rollcage.pod" (dict "root" $ "component" $component "role" $pool "own" $own "gpus" (ternary 1 0 $pool.gpu) "outlivesRun" true) | nindent 4 }}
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
