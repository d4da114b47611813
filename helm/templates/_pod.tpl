{{/*
The pod template of any role. It takes a dict:
  root, component
  role         the role's values, which go on top of allPods
  own          what the role itself adds: args, env, ports, volumes, volumeMounts, and further
               fields as `container` and `spec`
  gpus
  usesStore    whether it gets the object store's credentials
  outlivesRun  whether it serves one run after another, and reads only the files that it is given by name
*/}}
{{- define "rollcage.pod" -}}
{{- $root := .root -}}
{{- $values := .root.Values -}}
{{- $common := include "rollcage.common" . | fromYaml -}}
{{- $pod := mergeOverwrite (deepCopy $values.allPods) (deepCopy .role) -}}
{{- range $key := list "env" "envFrom" "volumes" "volumeMounts" "tolerations" "topologySpreadConstraints" -}}
{{- $all := list -}}
{{- range list $common $.own $values.allPods $.role -}}
{{- $all = concat $all (get . $key | default list) -}}
{{- end -}}
{{- $_ := set $pod $key $all -}}
{{- end -}}
{{- $args := concat .own.args ($pod.extraArgs | default list) -}}
{{- $resources := $pod.resources | default dict -}}
{{- if .gpus -}}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $values.gpuResource .gpus)) -}}
{{- end -}}
metadata:
  labels:
    {{- merge (include "rollcage.selector" (list $root .component) | fromYaml) ($pod.podLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    {{- /* Files are read once, so a change here replaces the pod. */}}
    {{- $inputs := list $values.files $values.run.name | toJson }}
    {{- if .outlivesRun }}
    {{- $inputs = include "rollcage.namedFiles" (list $root $args $pod.env) }}
    {{- end }}
    rollcage/inputs: {{ sha256sum $inputs | trunc 16 | quote }}
    {{- with $pod.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  serviceAccountName: {{ and .usesStore $values.objectStore.serviceAccountName | default (include "rollcage.name" $root) }}
  {{- include "rollcage.podSpec" (list $root $pod) | nindent 2 }}
  {{- with .own.spec }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: rollcage
      image: {{ $pod.image | default (ternary $values.images.cuda $values.images.cpu (gt (int .gpus) 0)) | quote }}
      {{- include "rollcage.containerSpec" $root | nindent 6 }}
      workingDir: /work
      args: {{- toYaml $args | nindent 8 }}
      {{- /* A variable that is given again replaces the first, since the API server refuses twins. */}}
      {{- $last := dict }}
      {{- range $pod.env }}{{ $_ := set $last .name . }}{{ end }}
      env:
        {{- range $variable := $pod.env }}
        {{- with get $last $variable.name }}
        {{- list . | toYaml | nindent 8 }}
        {{- $_ := unset $last .name }}
        {{- end }}
        {{- end }}
      {{- with $pod.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .own.container }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      resources: {{- toYaml $resources | nindent 8 }}
      volumeMounts: {{- toYaml $pod.volumeMounts | nindent 8 }}
  volumes: {{- toYaml $pod.volumes | nindent 4 }}
{{- end -}}

{{/* (list ROOT VALUES): the fields that Redis's pod has too. */}}
{{- define "rollcage.podSpec" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
{{- /* They would arrive as ROLLCAGE_* variables, which are options. */}}
enableServiceLinks: false
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- with $values.images.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "rollcage.containerSpec" -}}
imagePullPolicy: {{ .Values.images.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end -}}

{{/* (list ROOT SECONDS): the probes of a role that may take that long to start. */}}
{{- define "rollcage.probes" -}}
{{- $health := dict "path" "/health" "port" "http" "scheme" (include "rollcage.scheme" (first .) | upper) -}}
startupProbe:
  httpGet: {{ toJson $health }}
  periodSeconds: 5
  timeoutSeconds: 4
  failureThreshold: {{ div (last .) 5 | add1 }}
readinessProbe:
  httpGet: {{ toJson $health }}
  periodSeconds: 10
  timeoutSeconds: 5
livenessProbe:
  {{- /* A worker that waits for the server's weights is not healthy, but a restart would not help it. */}}
  tcpSocket: { port: http }
  periodSeconds: 20
  timeoutSeconds: 10
{{- end -}}
