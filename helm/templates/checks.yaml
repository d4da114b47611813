{{- /* Values that would install and then not work. values.schema.json checks each value alone. */ -}}
{{- $settings := include "rollcage.settings" . | fromJson -}}
{{- if not (get $settings "model.name") -}}
{{- fail "the recipe has no model.name; add it" -}}
{{- end -}}
{{- if and (gt (int .Values.rolloutServer.replicas) 1) (not .Values.objectStore.url) -}}
{{- fail "replicas of the rollout server have to share their weights; set objectStore.url, or rolloutServer.replicas=1" -}}
{{- end -}}
{{- with .Values.run.persistence -}}
{{- if and .enabled $.Values.trainer.enabled (gt (int $.Values.trainer.nodes) 1) (ne .accessMode "ReadWriteMany") -}}
{{- fail "every trainer node mounts the run folders; set run.persistence.accessMode=ReadWriteMany" -}}
{{- end -}}
{{- if and (not .enabled) $.Values.trainer.enabled (not $.Values.objectStore.url) -}}
{{- fail "checkpoints would be lost with the trainer's pod; set run.persistence.enabled=true, or objectStore.url" -}}
{{- end -}}
{{- end -}}
{{- if and (eq (get $settings "train.tuning") "full") .Values.trainer.enabled (not .Values.run.persistence.enabled) -}}
{{- fail "the run's folder says which checkpoint has the trained weights; set run.persistence.enabled=true" -}}
{{- end -}}
{{- if and .Values.serviceMonitor.enabled .Values.networkPolicy.enabled (not .Values.networkPolicy.monitors) -}}
{{- fail "the network policies would keep Prometheus out; name its pods in networkPolicy.monitors" -}}
{{- end -}}
{{- $hosts := .Values.envHosts -}}
{{- if and ($hosts.persistence).enabled (gt (int $hosts.replicas) 1) (not (include "rollcage.isShared" (list . $hosts.persistence))) -}}
{{- fail "every host mounts /saved; set envHosts.persistence.accessMode=ReadWriteMany, or singleNode=true if all pods are on one node" -}}
{{- end -}}
{{- $mounts := list -}}
{{- range list (include "rollcage.common" (dict "root" .) | fromYaml) (include "rollcage.envHost" . | fromYaml) .Values.allPods $hosts -}}
{{- $mounts = concat $mounts (.volumeMounts | default list) -}}
{{- end -}}
{{- range $key, $path := $settings -}}
{{- if and $path $hosts.replicas (regexMatch `^envs\..+\.data_(path_to_save_groups|dir_to_save_evals)$` $key) -}}
{{- $mount := include "rollcage.mountOf" (list $path $mounts) | fromJson -}}
{{- if or (not $mount) $mount.readOnly -}}
{{- fail (printf "the hosts cannot write to %s, the recipe's %s; give a path under /saved, with envHosts.persistence.enabled=true, or under a writable mount of your own" $path $key) -}}
{{- end -}}
{{- end -}}
{{- end -}}
