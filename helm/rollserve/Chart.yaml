apiVersion: v2
name: rollserve
description: Exact rollouts and LoRA pushes for reinforcement learning, on vLLM and KubeRay
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.29.0-0"
