{{- define "rollcage.trainer" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- $gpus := int $values.trainer.gpusPerNode -}}
{{- $service := include "rollcage.nameOf" (list $root "trainer") -}}
args:
  - rollcage
  - trainer
  - /etc/rollcage/recipe/recipe.toml
  - --out=/runs/{{ $values.run.name }}
  {{- if $values.objectStore.url }}
  - {{ printf "--checkpoints=%s/checkpoints" (include "rollcage.objects" $root) | quote }}
  {{- end }}
  - --http={{ include "rollcage.anyAddress" $root }}:9003
  - --log-format={{ $values.logFormat }}
  {{- if gt $gpus 1 }}
  - --trainer-devices=cuda:0-{{ sub $gpus 1 }}
  {{- end }}
  - --set=model.device={{ if $gpus }}cuda{{ else }}cpu{{ end }}
  {{- range $values.recipeOverrides }}
  {{- /* Kubernetes would expand $(NAME). */}}
  - {{ printf "--set=%s" . | replace "$" "$$" | toJson }}
  {{- end }}
env:
  - name: WORLD_SIZE
    value: {{ int $values.trainer.nodes | quote }}
  - name: MASTER_ADDR
    value: {{ last . }}-0.{{ $service }}
  - name: MASTER_PORT
    value: "29500"
  {{- /* A pod has its GPUs to itself. */}}
  - { name: ROLLCAGE_MEMORY_SHARE, value: "1" }
  {{- include "rollcage.threadsEnv" (list $values.trainer $gpus) | nindent 2 }}
container:
  ports:
    - { name: http, containerPort: 9003 }
    - { name: ranks, containerPort: 29500 }
  {{- include "rollcage.probes" (list $root 3600) | nindent 2 }}
spec:
  restartPolicy: Never
  subdomain: {{ $service }}
  terminationGracePeriodSeconds: {{ int $values.trainer.drainSeconds }}
volumeMounts:
  - { name: recipe, mountPath: /etc/rollcage/recipe, readOnly: true }
  - { name: runs, mountPath: /runs }
  - { name: shm, mountPath: /dev/shm }
volumes:
  - name: recipe
    configMap: { name: {{ include "rollcage.nameOf" (list $root "recipe") }} }
  - name: runs
    {{- include "rollcage.volume" (list $root "runs" $values.run.persistence $values.run.persistence.enabled) | nindent 4 }}
  - name: shm
    emptyDir: { medium: Memory, sizeLimit: {{ quote $values.trainer.sharedMemory }} }
{{- end -}}

{{/* (list ROOT JOB_NAME) */}}
{{- define "rollcage.trainerJob" -}}
{{- $root := first . -}}
{{- $role := $root.Values.trainer -}}
{{- $own := include "rollcage.trainer" . | fromYaml -}}
completionMode: Indexed
completions: {{ int $role.nodes }}
parallelism: {{ int $role.nodes }}
{{- /* One rank's end ends all the others. */}}
backoffLimit: {{ mul $role.maxRestarts $role.nodes }}
podReplacementPolicy: Failed
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions: [{ type: DisruptionTarget, status: "True" }]
    {{- /* All ranks checkpoint and exit so when any of them is told to stop. */}}
    - action: Ignore
      onExitCodes: { operator: In, values: [130] }
template:
  {{- include "rollcage.pod" (dict "root" $root "component" "trainer" "role" $role "own" $own "gpus" (int $role.gpusPerNode) "usesStore" true) | nindent 2 }}
{{- end -}}

{{- if .Values.trainer.enabled -}}
{{- /* A Job cannot be changed, so a change gives it a new name. The new Job resumes the run. */ -}}
{{- $revision := include "rollcage.trainerJob" (list . "") | cat .Values.recipe | sha256sum | trunc 8 -}}
{{- $name := include "rollcage.nameOf" (list . (printf "trainer-%s" $revision)) -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rollcage.labels" (list . "trainer") | nindent 4 }}
spec: {{- include "rollcage.trainerJob" (list . $name) | nindent 2 }}
{{- include "rollcage.service" (list . "trainer" (dict "http" 9003 "ranks" 29500) true) }}
{{- if .Values.trainer.blockEvictions }}
{{- include "rollcage.disruptionBudget" (list . "trainer" (dict "minAvailable" (int .Values.trainer.nodes))) }}
{{- end }}
{{- end }}
