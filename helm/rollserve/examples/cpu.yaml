# For development: a small model on one node without GPUs, with 2 cores and 12 GiB to spare.
# `make image DEVICE=cpu` builds the image.
model: HuggingFaceTB/SmolLM2-135M-Instruct
maxModelLen: 1024
maxReplicas: 1
longestRolloutSeconds: 120
upgrade: {spareGpus: false}
image: {tag: 0.3.0-ray2.53.0-cpu}
storeVolume: {size: 2Gi}
head:
  resources: {requests: {cpu: 250m, memory: 3Gi}, limits: {memory: 4Gi}}
worker:
  gpuResource: ""
  onePerNode: false
  resources: {requests: {cpu: 500m, memory: 6Gi}, limits: {memory: 8Gi}}
