# A trial of the default recipe on one node with 4 cores and 8 GiB, such as kind or minikube.
singleNode: true
recipeOverrides:
  - worker.kv_cache_mib=512
  - queue.budget_mib=512
run:
  persistence: { size: 2Gi }
modelCache:
  enabled: true
  # Pods on one node can share it.
  accessMode: ReadWriteOnce
  size: 2Gi
rolloutServer:
  persistence: { size: 2Gi }
  resources:
    requests: { cpu: 100m, memory: 256Mi }
workerDefaults:
  resources:
    requests: { cpu: 1, memory: 1536Mi }
envHosts:
  persistence: { size: 2Gi }
  resources:
    requests: { cpu: 100m, memory: 256Mi }
trainer:
  resources:
    requests: { cpu: 1500m, memory: 3Gi }
redis:
  maxMemoryMib: 1024
  persistence: { size: 2Gi }
  resources:
    requests: { cpu: 100m, memory: 256Mi }
