# Nodes with eight 80 GB GPUs: two that train and four that sample. For N nodes, change
# trainer.nodes and workers.policy.replicas (eight to a node). These sizes have not been run.
# It needs objectStore.url, and a storage class with ReadWriteMany.
recipe: |
  [model]
  name = "Qwen/Qwen3-8B"

  [train]
  steps = 1000
  batch_size = 4096

  [queue]
  budget_mib = 16384

  [envs.pairwise_judgement]
  train_dataset = "hf://datasets/HuggingFaceH4/ultrafeedback_binarized/data/train_prefs-*.parquet"
  eval_dataset = "hf://datasets/allenai/reward-bench-2"
  num_choices = 2
  eval_num_choices = 4
  thinking_mode = true
  train_max_tokens = 2048
  eval_max_tokens = 2048
  steps_per_eval = 100

run:
  persistence: { accessMode: ReadWriteMany, size: 100Gi }
modelCache:
  enabled: true
  size: 200Gi

rolloutServer:
  replicas: 2
  resources:
    requests: { cpu: 4, memory: 8Gi }
workers:
  policy:
    replicas: 32
    gpu: true
    resources:
      requests: { cpu: 8, memory: 64Gi }
    tolerations: &gpuNodes
      - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
    disruptionBudget: { maxUnavailable: 25% }
envHosts:
  replicas: 4
  resources:
    requests: { cpu: 4, memory: 8Gi }
trainer:
  nodes: 2
  gpusPerNode: 8
  sharedMemory: 16Gi
  resources:
    requests: { cpu: 64, memory: 512Gi }
  tolerations: *gpuNodes
redis:
  maxMemoryMib: 20480
  persistence: { size: 100Gi }
  resources:
    requests: { cpu: 2, memory: 40Gi }
