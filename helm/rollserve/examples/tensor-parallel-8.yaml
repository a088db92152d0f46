# A large model on nodes of eight GPUs, with shared caches so that a new node starts quickly.
model: Qwen/Qwen2.5-72B-Instruct
tensorParallelSize: 8
maxModelLen: 16384
minReplicas: 1
maxReplicas: 4
modelCache: {size: 500Gi}
compileCache: {size: 20Gi}
storeVolume: {accessMode: ReadWriteMany, size: 200Gi}
