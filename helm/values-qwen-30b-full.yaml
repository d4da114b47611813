# For recipes/qwen-30b-full.toml, on top of values-gpu.yaml: four nodes train and eight sample.
#   helm install big helm -f helm/values-gpu.yaml -f helm/values-qwen-30b-full.yaml --set-file recipe=recipes/qwen-30b-full.toml
# These sizes have not been run. A checkpoint is 366 GB, and the object store holds up to three.
modelCache:
  size: 200Gi
workers:
  policy:
    replicas: 64
    # The next weights wait in the pod's memory: 61 GB.
    resources:
      requests: { cpu: 8, memory: 96Gi }
trainer:
  nodes: 4
  # For the last step and its checkpoint.
  drainSeconds: 1200
