# For recipes/qwen-8b-full.toml, on top of values-gpu.yaml: one node trains and two sample.
#   helm install big helm -f helm/values-gpu.yaml -f helm/values-qwen-8b-full.yaml --set-file recipe=recipes/qwen-8b-full.toml
# These sizes have not been run. A checkpoint is 98 GB, and the object store holds up to three.
modelCache:
  size: 100Gi
workers:
  policy:
    replicas: 16
    # The next weights wait in the pod's memory: 16 GB.
    resources:
      requests: { cpu: 8, memory: 48Gi }
trainer:
  nodes: 1
  # For the last step and its checkpoint.
  drainSeconds: 1200
