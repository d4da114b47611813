# On top of values-cpu.yaml or values-gpu.yaml: hosts with openai, reasoning-gym, textarena and verifiers,
# for the recipe types agent, reasoning_gym, textarena and verifiers. No other role needs them.
envHosts:
  image: rollcage:0.1.0-agents
  resources:
    requests: { memory: 4Gi }
