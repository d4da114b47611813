{{/* The keys of the recipe that roles other than the trainer need, as JSON: {"worker.batch_tokens": "768"}. */}}
{{- define "rollcage.settings" -}}
{{- $recipe := .Values.recipe | trimPrefix "\ufeff" | fromToml -}}
{{- with $recipe.Error -}}
{{- fail (printf "recipe must be a TOML file's text, as from --set-file recipe=FILE: %s" .) -}}
{{- end -}}
{{- $settings := dict -}}
{{- range $section := list "model" "train" "worker" "queue" "envs" -}}
{{- include "rollcage.flatten" (list $settings $section (get $recipe $section | default dict)) -}}
{{- end -}}
{{- range .Values.recipeOverrides -}}
{{- $assignment := splitn "=" 2 . -}}
{{- $_ := set $settings (trim $assignment._0) (trimAll "\"'" $assignment._1) -}}
{{- end -}}
{{- toJson $settings -}}
{{- end -}}

{{/* (list SETTINGS KEY VALUE): adds the value to the settings, or all that is in it if it is a table. */}}
{{- define "rollcage.flatten" -}}
{{- if kindIs "map" (last .) -}}
{{- range $key, $value := last . -}}
{{- include "rollcage.flatten" (list (first $) (printf "%s.%s" (index $ 1) $key) $value) -}}
{{- end -}}
{{- else -}}
{{- $_ := set (first .) (index . 1) (toString (last .)) -}}
{{- end -}}
{{- end -}}

{{/* (list ROOT KEY...): the variables that stand for those keys, where the recipe has them. */}}
{{- define "rollcage.settingsEnv" -}}
{{- $settings := include "rollcage.settings" (first .) | fromJson -}}
{{- range $key := rest . }}
{{- with get $settings $key }}
- name: ROLLCAGE_{{ splitList "." $key | last | upper }}
  value: {{ replace "_" "" . | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Not empty if the policy's workers need the untrained weights beside those of a run that trains them all. */}}
{{- define "rollcage.keepsUntrained" -}}
{{- $settings := include "rollcage.settings" . | fromJson -}}
{{- $isNeeded := false -}}
{{- range $key, $value := $settings -}}
{{- if hasPrefix "envs." $key -}}
{{- $name := index (splitList "." $key) 1 -}}
{{- $kind := get $settings (printf "envs.%s.type" $name) | default $name -}}
{{- $hasOwnJudge := false -}}
{{- range list "judge_url" "judge_model" "judge_worker" -}}
{{- $hasOwnJudge = or $hasOwnJudge (hasKey $settings (printf "envs.%s.%s" $name .)) -}}
{{- end -}}
{{- $isJudged := and (has $kind (list "rubric" "refine")) (not $hasOwnJudge) -}}
{{- $isExtra := and (contains ".extra_rewards" $key) (regexMatch "rubric|ranked" $value) -}}
{{- $isNeeded = or $isNeeded $isJudged $isExtra (has $kind (list "ranked" "verifiers" "dpo")) (eq $value "untrained") -}}
{{- end -}}
{{- end -}}
{{- $isKept := get $settings "worker.keep_untrained" | default (toString $isNeeded) -}}
{{- if and (eq (get $settings "train.tuning") "full") (eq $isKept "true") }}true{{ end -}}
{{- end -}}
