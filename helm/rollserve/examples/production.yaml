# A large fleet with its store in S3, a head that can restart, TLS and monitoring.
model: Qwen/Qwen2.5-32B-Instruct
tensorParallelSize: 4
minReplicas: 2
maxReplicas: 64
ingressReplicas: 4
store: s3://my-bucket/rollserve
envFrom: [{secretRef: {name: s3-credentials}}]
existingSecret: rollserve-keys
huggingFace: {existingSecret: hugging-face}
modelCache: {existingClaim: models}
head: {serves: false, minAvailable: 1}
worker: {nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
ray:
  redis: {address: "redis:6379", passwordSecret: redis}
ingress:
  className: nginx
  rest:
    host: rollouts.example.com
    tlsSecret: rollouts-tls
    annotations: {nginx.ingress.kubernetes.io/proxy-body-size: 256m}
  grpc:
    host: rollouts-grpc.example.com
    tlsSecret: rollouts-tls
    annotations:
      nginx.ingress.kubernetes.io/backend-protocol: GRPC
      nginx.ingress.kubernetes.io/proxy-body-size: 256m
networkPolicy:
  clients:
    - namespaceSelector: {matchLabels: {rollserve-clients: "true"}}
rbac:
  trainers: [{kind: ServiceAccount, name: trainer, namespace: training}]
  doctors: [{kind: Group, name: operators}]
monitoring: {podMonitor: true, rules: true, dashboard: true}
