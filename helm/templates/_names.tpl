{{/* Short enough for the longest suffix. A name that is cut ends in a hash, to stay distinct. */}}
{{- define "rollcage.name" -}}
{{- $name := ternary .Release.Name (printf "%s-rollcage" .Release.Name) (contains "rollcage" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 34 -}}
{{- $name = printf "%s-%s" (trunc 27 $name | trimSuffix "-") (sha256sum .Release.Name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* This and the next three take (list ROOT COMPONENT). An empty component is the whole release. */}}
{{- define "rollcage.nameOf" -}}
{{- list (include "rollcage.name" (first .)) (last .) | compact | join "-" -}}
{{- end -}}

{{- define "rollcage.selector" -}}
app.kubernetes.io/name: rollcage
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{- define "rollcage.labels" -}}
{{- $root := first . -}}
{{ include "rollcage.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "rollcage.metadata" -}}
metadata:
  name: {{ include "rollcage.nameOf" . }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- include "rollcage.labels" . | nindent 4 }}
{{- end -}}

{{- define "rollcage.tokenSecret" -}}
{{- .Values.auth.existingSecret | default (include "rollcage.name" .) -}}
{{- end -}}

{{/* Empty if there is no guest token. It is a Secret of its own, so that guests can be let read it. */}}
{{- define "rollcage.guestSecret" -}}
{{- with .Values.auth.guest -}}
{{- .existingSecret | default (ternary (include "rollcage.nameOf" (list $ "guest")) "" .enabled) -}}
{{- end -}}
{{- end -}}

{{- define "rollcage.redisSecret" -}}
{{- .Values.redis.existingSecret | default (include "rollcage.name" .) -}}
{{- end -}}

{{- define "rollcage.scheme" -}}
{{- if .Values.tls.existingSecret }}https{{ else }}http{{ end -}}
{{- end -}}

{{/* What a role binds. */}}
{{- define "rollcage.anyAddress" -}}
{{- if .Values.ipv6 }}[::]{{ else }}0.0.0.0{{ end -}}
{{- end -}}

{{/* Tells the run from any other in a Redis or a bucket that many releases share. */}}
{{- define "rollcage.runId" -}}
{{- $id := printf "%s_%s_%s" .Release.Namespace (.Release.Name | replace "." "-") .Values.run.name -}}
{{- if gt (len $id) 64 -}}
{{- $id = printf "%s_%s" (trunc 55 $id) (sha256sum $id | trunc 8) -}}
{{- end -}}
{{- $id -}}
{{- end -}}

{{- define "rollcage.objects" -}}
{{- printf "%s/%s" (trimSuffix "/" .Values.objectStore.url) (include "rollcage.runId" .) -}}
{{- end -}}
