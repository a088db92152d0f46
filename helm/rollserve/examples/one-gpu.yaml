# One replica on one GPU, on a cluster that has no other. An upgrade waits for the old replica.
model: Qwen/Qwen2.5-7B-Instruct
maxReplicas: 1
longestRolloutSeconds: 600
upgrade: {spareGpus: false}
