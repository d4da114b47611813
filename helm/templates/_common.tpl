{{/* The variables and volumes of every role. It takes the same dict as rollcage.pod. */}}
{{- define "rollcage.common" -}}
{{- $root := .root -}}
{{- $values := .root.Values -}}
env:
  - name: HOME
    value: /tmp
  - name: HF_HOME
    value: /cache
  - name: ROLLCAGE_SERVER
    value: {{ include "rollcage.scheme" $root }}://{{ include "rollcage.nameOf" (list $root "rollout-server") }}:50051
  - name: ROLLCAGE_TOKEN
    valueFrom:
      secretKeyRef: { name: {{ include "rollcage.tokenSecret" $root | quote }}, key: token }
  {{- with include "rollcage.guestSecret" $root }}
  - name: ROLLCAGE_GUEST_TOKEN
    valueFrom:
      secretKeyRef: { name: {{ quote . }}, key: token }
  {{- end }}
  {{- with $values.huggingFace.existingSecret }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: { name: {{ quote . }}, key: token }
  {{- end }}
  {{- if $values.tls.existingSecret }}
  - name: ROLLCAGE_TLS_CERT
    value: /etc/rollcage/tls/tls.crt
  - name: ROLLCAGE_TLS_KEY
    value: /etc/rollcage/tls/tls.key
  - name: ROLLCAGE_TLS_CA
    value: /etc/rollcage/tls/ca.crt
  - name: ROLLCAGE_TLS_SERVER_NAME
    value: {{ quote $values.tls.serverName }}
  {{- end }}
  {{- if .usesStore }}
  {{- with $values.objectStore.endpoint }}
  - name: AWS_ENDPOINT_URL
    value: {{ quote . }}
  {{- end }}
  {{- with $values.objectStore.region }}
  - name: AWS_REGION
    value: {{ quote . }}
  {{- end }}
{{- with $values.objectStore.existingSecret }}
envFrom:
  - secretRef: { name: {{ quote . }} }
{{- end }}
  {{- end }}
volumeMounts:
  - { name: tmp, mountPath: /tmp }
  - { name: files, mountPath: /work, readOnly: true }
  - { name: cache, mountPath: /cache }
  {{- if $values.tls.existingSecret }}
  - { name: tls, mountPath: /etc/rollcage/tls, readOnly: true }
  {{- end }}
volumes:
  - name: tmp
    emptyDir: {}
  - name: files
    configMap: { name: {{ include "rollcage.nameOf" (list $root "files") }}, defaultMode: 0555 }
  - name: cache
    {{- include "rollcage.volume" (list $root "cache" $values.modelCache (and $values.modelCache.enabled (ne .component "rollout-server"))) | nindent 4 }}
  {{- with $values.tls.existingSecret }}
  - name: tls
    secret: { secretName: {{ quote . }}, defaultMode: 0440 }
  {{- end }}
{{- end -}}

{{/* (list ROOT COMPONENT PERSISTENCE IS_KEPT): the source of a volume. */}}
{{- define "rollcage.volume" -}}
{{- if last . -}}
persistentVolumeClaim:
  claimName: {{ (index . 2).existingClaim | default (include "rollcage.nameOf" (slice . 0 2)) | quote }}
{{- else -}}
emptyDir: {}
{{- end -}}
{{- end -}}

{{/* (list ROLE GPUS): without a limit, a role on CPUs would start a thread for each of the node's cores. */}}
{{- define "rollcage.threadsEnv" -}}
{{- $resources := (first .).resources | default dict -}}
{{- if and (not (last .)) ($resources.requests).cpu (not ($resources.limits).cpu) }}
- name: ROLLCAGE_THREADS
  valueFrom:
    resourceFieldRef: { resource: requests.cpu }
{{- end }}
{{- end -}}
