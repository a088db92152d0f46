# The values down to `image` are the settings of docs/settings.md, in camelCase. Null leaves a
# setting at the service's default.
#
# Those marked "in place" reach the running cluster. Changing most others makes KubeRay build a
# second cluster and move traffic to it; see `upgrade`.

# The base model: a Hugging Face name, an s3:// URL, or a folder that `volumes` mounts. Required.
model: ""
# The model's name in replies and metrics. Default: its own, also if given as a folder.
servedModelName: null
# The model's branch, tag or commit. Default: the one that the store records, else main.
revision: null
# Run code that comes with the model.
trustRemoteCode: false
# GPUs per replica, all on one node. Each worker pod asks for this many.
tensorParallelSize: 1
# auto, bfloat16, float16 or float32.
dtype: auto
# The context length, or auto for the longest that fits. Default: the model's own.
maxModelLen: null
# The highest adapter rank to accept.
maxLoraRank: 32
# Versions that a replica holds at once.
maxLoras: 8
# Let adapters change a mixture's experts too, which takes GPU memory and time at each step.
expertAdapters: false
# The most images in a prompt. 0 skips the tower. Default: 16 for a model that can see.
maxImages: null
# The hosts that images are fetched from. Any other image must be a data: URL.
imageHosts: []
# Take pushes of the whole model, for one policy, in place of adapters. The store must hold
# keepVersions + 1 of them, and each GPU pod's disk one.
fullWeights: false
# vLLM's settings for speculative decoding, such as {method: ngram, num_speculative_tokens: 3}.
speculativeConfig: null
# Have each replica hold its logprobs against transformers before it serves.
selfCheck: true
# Let vLLM schedule a step while the last one runs.
asyncScheduling: true
# Use our kernels, and run several decode steps at once.
tuned: true
# Run several decode steps at once, and draft tokens from other samples, where that pays.
drafts: true
# vLLM's parser for the model's tool calls, such as hermes.
toolCallParser: null
# vLLM's parser for the model's reasoning, such as qwen3.
reasoningParser: null
# Further vLLM engine arguments, such as {gpu_memory_utilization: 0.85}.
engineArgs: {}

# Replicas that a new cluster starts before it takes traffic. Default: minReplicas. If it is above
# that, Serve also drains the fleet down to it at each change in place.
replicas: null
# The fewest replicas. With 0, an idle fleet frees every GPU. In place.
minReplicas: 1
# The most replicas. In place.
maxReplicas: 4
# One replica is wanted for each this many running and waiting samples. In place.
sequencesPerReplica: 256
# How long a replica must be spare before it goes. Make it longer than a training step. In place.
scaleDownIdleSeconds: 900
# Processes that take calls. The first runs on the head, and each other in a CPU pod. In place.
ingressReplicas: 1
# How long a replica, a pod or an old cluster may take to finish its rollouts.
longestRolloutSeconds: 1800
# How long a replica or its engine may fail to answer before it is replaced.
hangTimeoutSeconds: 180
# How long a rollout waits while no replica is ready. A cold start must fit: node, image and model.
capacityTimeoutSeconds: 1800
# The most samples running and waiting in the whole fleet. Further requests get 429.
maxQueuedSamples: 262144

# The address to listen on. Use "::" on an IPv6 cluster.
host: 0.0.0.0
# The REST port.
port: 8000
# The gRPC port.
grpcPort: 9000
# The first of 16 ports on which each pod's ingresses take the SDK's pushes faster.
dataPort: 9100
# Check keys.
auth: true
# The key that opens sampling. Default: made once, and kept across upgrades. In place.
apiKey: null
# The key that opens everything. Default: as for apiKey. In place.
adminKey: null
# A file with the API key that `volumes` mounts. Default: that of the release's Secret, which
# `helm test`, the PodMonitor and `rollserve kube` take in any case.
apiKeyFile: null
# The same for the admin key.
adminKeyFile: null
# A file of named keys that `volumes` mounts. Or see `namedKeys`.
keysFile: null
# Where the JSON log goes. This is the container's output, for `kubectl logs`.
logFile: /proc/1/fd/1
# Where vLLM's own output goes. This too is for `kubectl logs`.
engineLogFile: /proc/1/fd/2

# An s3:// URL that keeps policies. Default: the volume of `storeVolume`.
store: null
# How many of a policy's newest versions always keep their weights.
keepVersions: 8
# How long an older version keeps its weights after its last use.
keepIdleSeconds: 120
# How long an episode's turns are kept once it is closed or has expired.
keepEpisodeSeconds: 3600

# The image that `make image` builds. Push it to a registry that your nodes can read.
image:
  # Its name, with the registry.
  repository: rollserve
  # Its tag. The chart needs Ray 2.53.0 in it.
  tag: 0.3.0-ray2.53.0-cu126
  # Such as sha256:…, to pin it. It is used in place of the tag.
  digest: null
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
  # Names of Secrets for the registry.
  pullSecrets: []

# The user and group of every pod. Null leaves them to the platform, as is always done on OpenShift.
runAsUser: 10001

# Containers can write only to their volumes. /tmp is one, and is their home.
readOnlyRoot: true

# Kueue's local queue, whose quota the pods then count against.
queueName: null

# Your own Secret, with the keys `api-key` and `admin-key`. Use it with Argo CD or `helm template`,
# which cannot look up the made keys and would make new ones each time. It rotates in place.
existingSecret: null

# Keys for teams and agents, each with its own rights; see docs/settings.md.
namedKeys:
  # A Secret that has their file under the key `keys.yaml`. Changes to it take effect in place.
  existingSecret: null

# For gated and private models.
huggingFace:
  # The token.
  token: null
  # Or a Secret that has it under the key `token`.
  existingSecret: null

# The volume that keeps policies, unless `store` is set. Only the head mounts it, and it is kept
# when the release is uninstalled.
storeVolume:
  # With ReadWriteOnce, an upgrade's new head must fit on the old head's node, and is sent there.
  # ReadWriteMany has no such limit.
  accessMode: ReadWriteOnce
  # Its size. It needs room for keepVersions adapters of each policy, and some more.
  size: 50Gi
  # Its storage class. Default: the cluster's.
  storageClass: null
  # Or a claim of your own, with this access mode.
  existingClaim: null

# Downloaded models. Without a claim or a size, each pod downloads its own copy.
modelCache:
  # Makes a ReadWriteMany claim of this size.
  size: null
  # That claim's storage class.
  storageClass: null
  # Or a ReadWriteMany claim of your own.
  existingClaim: null

# What vLLM and Triton compile. Without a claim or a size, each worker compiles for itself.
compileCache:
  # Makes a ReadWriteMany claim of this size.
  size: null
  # That claim's storage class.
  storageClass: null
  # Or a ReadWriteMany claim of your own.
  existingClaim: null

# The CPU pod with Ray's head and the registry.
head:
  # Run an ingress here, and take traffic. Turn it off for a large fleet, and on an IPv6 cluster.
  serves: true
  # Ray's object store gets 30% of the memory, and holds the adapters that are being pushed.
  resources: {requests: {cpu: "4", memory: 16Gi}, limits: {memory: 16Gi}}
  # Where it may run.
  nodeSelector: {}
  # Taints that it accepts.
  tolerations: []
  # Rules for where it runs, beside the chart's own.
  affinity: {}
  # Its priority class.
  priorityClassName: null
  # Further labels.
  labels: {}
  # Further annotations.
  annotations: {}
  # Containers that run first.
  initContainers: []
  # Containers that run beside Ray's.
  sidecars: []
  # Any of startupProbe, livenessProbe and readinessProbe, in place of the default.
  probes: {}
  # With 1, a PodDisruptionBudget keeps a drain from evicting it.
  minAvailable: null

# The CPU pods for further ingress replicas.
ingressPods:
  # For one ingress and Serve's proxy.
  resources: {requests: {cpu: "2", memory: 8Gi}, limits: {memory: 8Gi}}
  # Where they may run.
  nodeSelector: {}
  # Taints that they accept.
  tolerations: []
  # Rules for where they run, beside the chart's own.
  affinity: {}
  # Their priority class.
  priorityClassName: null
  # Further labels.
  labels: {}
  # Further annotations.
  annotations: {}
  # Containers that run first.
  initContainers: []
  # Containers that run beside Ray's.
  sidecars: []
  # Any of startupProbe, livenessProbe and readinessProbe, in place of the default.
  probes: {}
  # How many a PodDisruptionBudget keeps through a drain. Default: all but one. In place.
  minAvailable: null

# The GPU pods, each with one replica.
worker:
  # The resource that stands for a GPU. With "", replicas run on CPUs; see examples/cpu.yaml.
  gpuResource: nvidia.com/gpu
  # Keep workers on separate nodes. A node's GPUs beyond tensorParallelSize then stay idle: seven of
  # eight with the defaults. Turn it off to fill each node with replicas.
  onePerNode: true
  # All but the GPUs. Default, for each GPU: 4 cores, 32 GiB, and 20 GiB of disk for each copy of
  # the model: one if each pod downloads it, and one with fullWeights.
  resources: {}
  # Where they may run.
  nodeSelector: {}
  # Taints that they accept.
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  # For clusters where the NVIDIA runtime is not the default.
  runtimeClassName: null
  # An account of your own, such as one that may read the model's bucket. Default: none.
  serviceAccountName: null
  # Rules for where they run, beside the chart's own.
  affinity: {}
  # Their priority class.
  priorityClassName: null
  # Further labels.
  labels: {}
  # Further annotations.
  annotations: {}
  # Containers that run first.
  initContainers: []
  # Containers that run beside Ray's.
  sidecars: []
  # Any of startupProbe, livenessProbe and readinessProbe, in place of the default.
  probes: {}
  # How many a PodDisruptionBudget keeps through a drain. Default: minReplicas less one. In place.
  minAvailable: null

# Further variables for every pod, as in a container's `env`.
env: []
# Further sources of variables, such as a Secret with AWS_ACCESS_KEY_ID and its fellows.
envFrom: []
# Further volumes for every pod, such as one with the model.
volumes: []
# Where those are mounted.
volumeMounts: []

# The head's service account, which is the only one that reaches the store.
serviceAccount:
  # Such as those that give it a cloud role.
  annotations: {}

# How one cluster replaces another.
upgrade:
  # With spare GPUs, the new cluster starts its replicas before it takes traffic. Without, it takes
  # traffic at once, and rollouts wait until the old cluster frees its GPUs. That needs a
  # capacityTimeoutSeconds at least 600 above longestRolloutSeconds, and minReplicas is then no
  # longer changed in place.
  spareGpus: true

# Ray itself.
ray:
  # Guard Ray's own ports with a token, which KubeRay makes.
  tokenAuth: true
  # Ray's autoscaler, which runs beside the head.
  autoscaler:
    # How long a new pod may take to get a node and its image, before it is replaced.
    podStartSeconds: 3600
    # Its resources. It needs more memory as the fleet grows.
    resources: {requests: {cpu: 500m, memory: 1Gi}, limits: {memory: 2Gi}}
  # With Redis, workers and their replicas outlive a restart of the head.
  redis:
    # Its host and port.
    address: null
    # A Secret that has its password under the key `password`.
    passwordSecret: null

# The Service for REST and gRPC, named RELEASE-serve-svc. In place.
service:
  # ClusterIP, NodePort or LoadBalancer.
  type: ClusterIP
  # Such as those for a cloud's load balancer.
  annotations: {}

# Kubernetes Ingresses, each made if it has a host.
ingress:
  # The controller.
  className: null
  # For REST.
  rest:
    # Its host name.
    host: null
    # A Secret with its certificate.
    tlsSecret: null
    # Allow bodies of 64 MiB, and do not buffer replies.
    annotations: {}
  # For gRPC.
  grpc:
    # Its host name.
    host: null
    # A Secret with its certificate.
    tlsSecret: null
    # Tell the controller that the back end speaks gRPC.
    annotations: {}

# Routes for the Gateway API, each made if it has a host.
gateway:
  # The Gateways to attach to, as in a route's `parentRefs`.
  parentRefs: []
  # The host name for REST.
  restHost: null
  # The host name for gRPC.
  grpcHost: null

# Closes Ray's own ports to all but this release's pods and KubeRay's operator.
networkPolicy:
  # Make it.
  enabled: true
  # Who may reach REST, gRPC and the metrics, as a NetworkPolicy's `from`. Default: anyone.
  clients: []

# Subjects, as in a RoleBinding, who may use `rollserve kube`.
rbac:
  # May run `status`.
  viewers: []
  # May also read the keys, to connect.
  trainers: []
  # May run `status` and `doctor`, which reads nodes, CRDs and Deployments in the whole cluster.
  doctors: []

# For the Prometheus operator and Grafana.
monitoring:
  # Make a PodMonitor.
  podMonitor: false
  # Make a PrometheusRule with the alerts.
  rules: false
  # Make a ConfigMap with the dashboard, labelled for Grafana's sidecar.
  dashboard: false
  # Labels by which your Prometheus selects them.
  labels: {}
