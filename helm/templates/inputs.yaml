apiVersion: v1
kind: ServiceAccount
{{ include "rollcage.metadata" (list . "") }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
{{ include "rollcage.metadata" (list . "recipe") }}
data:
  recipe.toml: {{ toJson .Values.recipe }}
---
apiVersion: v1
kind: ConfigMap
{{ include "rollcage.metadata" (list . "files") }}
{{- /* As bytes, so that any encoding and any line ending arrive as they were. */}}
binaryData:
  {{- range $name, $content := .Values.files }}
  {{ quote $name }}: {{ b64enc $content | quote }}
  {{- else }} {}
  {{- end }}

{{- $keys := list }}
{{- if not .Values.auth.existingSecret }}{{ $keys = append $keys "token" }}{{ end }}
{{- if not (or .Values.redis.existingSecret .Values.redis.externalSecret) }}{{ $keys = append $keys "password" }}{{ end }}
{{- if $keys }}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace (include "rollcage.name" .)).data | default dict }}
---
apiVersion: v1
kind: Secret
{{ include "rollcage.metadata" (list . "") }}
data:
  {{- range $keys }}
  {{ . }}: {{ get $earlier . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}

{{- $guest := include "rollcage.guestSecret" . }}
{{- if and $guest (not .Values.auth.guest.existingSecret) }}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace $guest).data | default dict }}
---
apiVersion: v1
kind: Secret
{{ include "rollcage.metadata" (list . "guest") }}
data:
  token: {{ $earlier.token | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}

{{- if .Values.run.persistence.enabled }}
{{- include "rollcage.claim" (list . "runs" .Values.run.persistence) }}
{{- end }}
{{- if .Values.modelCache.enabled }}
{{- include "rollcage.claim" (list . "cache" .Values.modelCache) }}
{{- end }}
