apiVersion: v2
name: rollcage
description: Reinforcement-learning post-training for language models
type: application
version: 0.1.0
appVersion: 0.1.0
# For the preStop sleep action, and a Job's podReplacementPolicy.
kubeVersion: ">=1.30.0-0"
keywords: [reinforcement-learning, grpo, llm]
