# One release is one run. docs/kubernetes.md explains the choices.

# A recipe's TOML text: --set-file recipe=my.toml. The policy's workers take model.name,
# model.chat_template, model.quantize and [worker] from it, and the rollout server takes [queue].
# This one has no environment yet; the notes register one.
recipe: |
  [model]
  name = "HuggingFaceTB/SmolLM2-135M-Instruct"

  [train]
  steps = 80
  batch_size = 256
  max_staleness = 1

  [optimizer]
  learning_rate = 3e-4

  [grpo]
  advantage = "mean"
  entropy_coef = 0.3
# KEY=VALUE, as for `rollcage run --set`.
recipeOverrides: []
# Small files for every pod's working directory, 1 MiB in all: --set-file 'files.reward\.py=reward.py'.
files: {}

run:
  # Names the run's folder, its keys in Redis and its objects. A new name starts a new run.
  name: default
  # The run folders. More than one trainer node needs ReadWriteMany.
  persistence:
    enabled: true
    existingClaim: ""
    storageClass: ""
    accessMode: ReadWriteOnce
    size: 20Gi

# Built from deploy/Containerfile. Pods with GPUs take `cuda`. Any role may name its own `image`.
images:
  cpu: rollcage:0.1.0
  cuda: rollcage:0.1.0-cuda
  pullPolicy: IfNotPresent
  pullSecrets: []

auth:
  # A Secret with the key `token`. Without one, the chart makes a token and keeps it across upgrades.
  existingSecret: ""
  # A second token, whose holders may only sample, judge and read.
  guest:
    # The chart makes it,
    enabled: false
    # or takes it from a Secret with the key `token`.
    existingSecret: ""
tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it. It turns TLS on for all roles.
  existingSecret: ""
  # The one name that the certificate has to hold.
  serverName: rollcage
huggingFace:
  # A Secret with the key `token`, for HF_TOKEN.
  existingSecret: ""

# Downloaded models and data sets. Without a claim, each pod downloads its own.
modelCache:
  enabled: false
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 100Gi

# Weights and checkpoints on S3. Only the rollout server and the trainer's ranks get its credentials.
objectStore:
  # s3://bucket/prefix
  url: ""
  endpoint: ""
  region: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY,
  existingSecret: ""
  # or a ServiceAccount of yours that has a cloud identity.
  serviceAccountName: ""

# For every pod but Redis's. Each role takes the same keys, and `image`, `resources` and
# `extraArgs`: its lists are added to these, and its other values win.
allPods:
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  podAnnotations: {}
  podLabels: {}

rolloutServer:
  # More than one needs objectStore.url.
  replicas: 1
  # Holds the weights when there is no object store.
  persistence:
    existingClaim: ""
    storageClass: ""
    accessMode: ReadWriteOnce
    size: 20Gi
  resources:
    requests: { cpu: 500m, memory: 1Gi }
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: { app.kubernetes.io/component: rollout-server }
      matchLabelKeys: [app.kubernetes.io/instance]
  disruptionBudget: { maxUnavailable: 1 }

# Pools of inference workers, by name, each on top of workerDefaults.
workers:
  policy: {}
workerDefaults:
  replicas: 1
  # One worker drives one GPU.
  gpu: false
  # A teacher, target or judge: a model, an adapter or a run's folder, as the recipe names it.
  # Empty follows the trainer.
  frozenModel: ""
  # An adapter or a run's folder, on top of frozenModel.
  adapter: ""
  # What the recipe calls this model, if not frozenModel, or frozenModel+adapter.
  poolName: ""
  # The run folders, read-only at /runs. A model, adapter or template under /runs implies it.
  mountRuns: false
  # 0 takes the recipe's [worker] for the policy, and otherwise goes by the free memory.
  kvCacheMib: 0
  batchTokens: 0
  # The part of its GPU's memory that a worker may use. Lower it where pods share a card.
  memoryShare: 1
  # The time allowed for downloading and loading the model.
  startSeconds: 3600
  # The time allowed for finishing requests after SIGTERM.
  drainSeconds: 120
  resources:
    requests: { cpu: 2, memory: 4Gi }
  disruptionBudget: { maxUnavailable: 1 }
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # Requests for each worker, through a custom-metrics adapter. `metrics` replaces it.
    targetRequests: 16
    metrics: []

envHosts:
  replicas: 1
  drainSeconds: 120
  # The run folders, read-only at /runs.
  mountRuns: false
  # /saved, for data_path_to_save_groups and data_dir_to_save_evals. Several hosts need ReadWriteMany.
  persistence:
    enabled: false
    existingClaim: ""
    storageClass: ""
    accessMode: ReadWriteOnce
    size: 20Gi
  resources:
    requests: { cpu: 1, memory: 2Gi }
  disruptionBudget: { maxUnavailable: 1 }

trainer:
  # False leaves the queue to a trainer outside the release.
  enabled: true
  nodes: 1
  # One rank for each. With 0, each node is one rank on its CPUs.
  gpusPerNode: 0
  # How often all ranks may fail before the Job does. Evictions do not count.
  maxRestarts: 10
  # The time allowed for ending the step and checkpointing after SIGTERM.
  drainSeconds: 600
  # Holds up the draining of nodes until the run ends.
  blockEvictions: false
  # /dev/shm, through which NCCL joins the ranks of a node.
  sharedMemory: 1Gi
  resources:
    requests: { cpu: 2, memory: 4Gi }

redis:
  # A Secret with the key `url`, for a Redis of your own. The chart then runs none.
  externalSecret: ""
  # A Secret with the key `password`, of letters and digits. Without one, the chart makes it.
  existingSecret: ""
  image: docker.io/library/redis:7.2
  # Above the recipe's queue.budget_mib, and about half the memory that the pod may use.
  maxMemoryMib: 5120
  persistence:
    storageClass: ""
    size: 20Gi
  resources:
    requests: { cpu: 250m, memory: 1Gi }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  disruptionBudget: { maxUnavailable: 1 }

# An idle pod with the run folders, the model cache and /saved, for `kubectl exec` and `kubectl cp`.
shell:
  enabled: false
  resources:
    requests: { cpu: 50m, memory: 128Mi }

networkPolicy:
  enabled: true
  # Peers outside the release that may reach the rollout server and the workers.
  clients: []
  # Peers that may reach every role's HTTP port, such as Prometheus.
  monitors: []
  # If there are any, pods may reach only each other, DNS and what these egress rules allow.
  egress: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Says that all pods are on one node, where they can share a ReadWriteOnce claim.
singleNode: false
logFormat: json
gpuResource: nvidia.com/gpu
# For a cluster whose pods' first address is IPv6.
ipv6: false
# On OpenShift, set the user and the groups to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
