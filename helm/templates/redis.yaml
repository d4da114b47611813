{{- if not .Values.redis.externalSecret -}}
{{- $redis := .Values.redis -}}
apiVersion: apps/v1
kind: StatefulSet
{{ include "rollcage.metadata" (list . "redis") }}
spec:
  replicas: 1
  serviceName: {{ include "rollcage.nameOf" (list . "redis") }}
  selector:
    matchLabels: {{- include "rollcage.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rollcage.selector" (list . "redis") | nindent 8 }}
    spec:
      serviceAccountName: {{ include "rollcage.name" . }}
      {{- include "rollcage.podSpec" (list . $redis) | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote $redis.image }}
          {{- include "rollcage.containerSpec" . | nindent 10 }}
          command: [redis-server]
          {{- /* What is acknowledged is on the disk, and a full Redis pushes back. */}}
          args:
            - --requirepass
            - $(REDISCLI_AUTH)
            - --dir
            - /data
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            - --save
            - ""
            - --maxmemory
            - {{ int $redis.maxMemoryMib }}mb
            - --maxmemory-policy
            - noeviction
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: { name: {{ include "rollcage.redisSecret" . | quote }}, key: password }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            {{- /* It answers with an error, but with status 0, while it loads its data. */}}
            exec:
              command: [sh, -c, "redis-cli ping | grep -q PONG"]
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:
            tcpSocket: { port: redis }
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{- toYaml $redis.resources | nindent 12 }}
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec: {{- include "rollcage.claimSpec" $redis.persistence | nindent 8 }}
{{- include "rollcage.service" (list . "redis" (dict "redis" 6379) false) }}
{{- include "rollcage.disruptionBudget" (list . "redis" $redis.disruptionBudget) }}
{{- end }}
