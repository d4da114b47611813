{{/* A path as a pod sees it from its working directory. */}}
{{- define "rollcage.absolute" -}}
{{- ternary . (printf "/work/%s" .) (isAbs .) | clean -}}
{{- end -}}

{{/* (list ROOT ARGS ENV): as JSON, those of `files` that an argument or a variable names. */}}
{{- define "rollcage.namedFiles" -}}
{{- $paths := list -}}
{{- range index . 1 -}}
{{- $paths = append $paths (regexReplaceAll "^--[^=]*=" . "") -}}
{{- end -}}
{{- range index . 2 -}}
{{- $paths = append $paths (toString .value) -}}
{{- end -}}
{{- $named := dict -}}
{{- range $name, $content := (first .).Values.files -}}
{{- range compact $paths -}}
{{- if eq (include "rollcage.absolute" .) (printf "/work/%s" $name) -}}
{{- $_ := set $named $name $content -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $named -}}
{{- end -}}

{{/* (list PATH MOUNTS): as JSON, the innermost of the mounts that holds the path, or {}. */}}
{{- define "rollcage.mountOf" -}}
{{- $path := include "rollcage.absolute" (first .) -}}
{{- $found := dict -}}
{{- range last . -}}
{{- $holds := hasPrefix (printf "%s/" (clean .mountPath)) (printf "%s/" $path) -}}
{{- if and $holds (gt (len .mountPath) (len ($found.mountPath | default ""))) -}}
{{- $found = . -}}
{{- end -}}
{{- end -}}
{{- toJson $found -}}
{{- end -}}

{{/* (list ROOT PERSISTENCE): not empty if any pod can mount the claim while another has it. */}}
{{- define "rollcage.isShared" -}}
{{- if or (first .).Values.singleNode (eq (last .).accessMode "ReadWriteMany") }}true{{ end -}}
{{- end -}}

{{/* (list ROOT READER): the volume of the run folders, for a role that only reads them. */}}
{{- define "rollcage.runsToRead" -}}
{{- $runs := (first .).Values.run.persistence -}}
{{- if not $runs.enabled -}}
{{- fail (printf "%s reads /runs, which no claim holds; set run.persistence.enabled=true" (last .)) -}}
{{- end -}}
{{- if not (include "rollcage.isShared" (list (first .) $runs)) -}}
{{- fail (printf "%s reads /runs beside the trainer; set run.persistence.accessMode=ReadWriteMany, or singleNode=true if all pods are on one node" (last .)) -}}
{{- end -}}
- name: runs
  {{- include "rollcage.volume" (list (first .) "runs" $runs true) | nindent 2 }}
{{- end -}}
