# Rendered from helm/rollserve/examples/one-gpu.yaml by `make manifests`.
# It needs the Secret rollserve-keys; see docs/kubernetes.md.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "rollserve"
  labels:
    app.kubernetes.io/instance: rollserve
    app.kubernetes.io/name: rollserve
    app.kubernetes.io/part-of: rollserve
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: rollserve
      app.kubernetes.io/instance: "rollserve"
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: rollserve
              app.kubernetes.io/instance: "rollserve"
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}, {port: 8000}]
    - ports:
        - port: 8000
        - port: 9000
        - {port: 9100, endPort: 9115}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "rollserve-head"
  labels:
    app.kubernetes.io/instance: rollserve
    app.kubernetes.io/name: rollserve
    app.kubernetes.io/part-of: rollserve
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "rollserve-autoscaler"
  labels:
    app.kubernetes.io/instance: rollserve
    app.kubernetes.io/name: rollserve
    app.kubernetes.io/part-of: rollserve
data:
  ray_bootstrap_config.yaml: "{}"
  restart.sh: |
    trap exit TERM
    ray() { while true; do env -u BASH_ENV ray "$@" & wait $!; sleep 2; done; }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: "rollserve-store"
  labels:
    app.kubernetes.io/instance: rollserve
    app.kubernetes.io/name: rollserve
    app.kubernetes.io/part-of: rollserve
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: "50Gi"}}
---
apiVersion: v1
kind: Service
metadata:
  name: "rollserve-serve-svc"
  labels:
    app.kubernetes.io/instance: rollserve
    app.kubernetes.io/name: rollserve
    app.kubernetes.io/part-of: rollserve
spec:
  type: ClusterIP
  ports:
    - {name: serve, port: 8000}
    - {name: serve-grpc, port: 9000}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: "rollserve"
  labels:
    app.kubernetes.io/instance: rollserve
    app.kubernetes.io/name: rollserve
    app.kubernetes.io/part-of: rollserve
spec:
  rayClusterDeletionDelaySeconds: 660
  excludeHeadPodFromServeSvc: false
  serveConfigV2: |
    http_options:
      host: "0.0.0.0"
      port: 8000
      keep_alive_timeout_s: 3600
    grpc_options:
      port: 9000
      grpc_servicer_functions: [rollserve.api.grpc.add_services]
    logging_config: {log_level: WARNING}
    applications:
      - name: rollserve
        import_path: rollserve.fleet.app:application
        deployments:
          - name: Ingress
            num_replicas: 1
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
          - name: Replica
            ray_actor_options: {num_cpus: 0, num_gpus: 1, resources: {replica: 1}}
            autoscaling_config:
              min_replicas: 0
              max_replicas: 1
              target_ongoing_requests: 256
              downscale_delay_s: 900
              policy: {policy_function: "rollserve.fleet.autoscaler:follow_registry"}
  rayClusterConfig:
    rayVersion: 2.53.0
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 30
      resources: {"limits":{"memory":"2Gi"},"requests":{"cpu":"500m","memory":"1Gi"}}
      env:
        - {name: RAY_AUTOSCALER_RECONCILE_ALLOCATE_STATUS_TIMEOUT_S, value: "3600"}
        - {name: BASH_ENV, value: /autoscaler/restart.sh}
      volumeMounts: [{name: autoscaler, mountPath: /autoscaler}, {name: tmp, mountPath: /tmp}]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        resources: '"{\"ingress\": 1}"'
      template:
        metadata:
          labels:
            app.kubernetes.io/component: head
            app.kubernetes.io/instance: rollserve
            app.kubernetes.io/part-of: rollserve
            rollserve/generation: 6db46f4095846bb9
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            rollserve/checksum: bb5bb1b3a77487ee
        spec:
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          serviceAccountName: rollserve-head
          affinity: {"podAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":[{"labelSelector":{"matchLabels":{"app.kubernetes.io/component":"head","app.kubernetes.io/instance":"rollserve","app.kubernetes.io/part-of":"rollserve"}},"topologyKey":"kubernetes.io/hostname"}]}}
          containers:
            - name: ray
              image: "rollserve:0.3.0-ray2.53.0-cu126"
              imagePullPolicy: IfNotPresent
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
                readOnlyRootFilesystem: true
              resources: {"limits":{"memory":"16Gi"},"requests":{"cpu":"4","memory":"16Gi"}}
              livenessProbe: {"exec":{"command":["bash","-c","wget --tries 1 -T 10 -q -O /dev/null http://localhost:52365/api/healthz \u0026\u0026 wget --tries 1 -T 10 -q -O /dev/null http://localhost:8265/api/gcs_healthz \u0026\u0026 wget --tries 1 -T 10 -q -O /dev/null http://localhost:44217/metrics || { echo Ray, its dashboard or its autoscaler does not answer; exit 1; }"]},"failureThreshold":18,"periodSeconds":5,"timeoutSeconds":35}
              startupProbe: {"exec":{"command":["bash","-c","wget --tries 1 -T 10 -q -O /dev/null http://localhost:52365/api/healthz \u0026\u0026 wget --tries 1 -T 10 -q -O /dev/null http://localhost:8265/api/gcs_healthz \u0026\u0026 wget --tries 1 -T 10 -q -O /dev/null http://localhost:44217/metrics || { echo Ray, its dashboard or its autoscaler does not answer; exit 1; }"]},"failureThreshold":60,"periodSeconds":5,"timeoutSeconds":35}
              env:
                - name: ROLLSERVE_ADMIN_KEY_FILE
                  value: "/built-in-keys/admin-key"
                - name: ROLLSERVE_API_KEY_FILE
                  value: "/built-in-keys/api-key"
                - name: ROLLSERVE_ASYNC_SCHEDULING
                  value: "true"
                - name: ROLLSERVE_AUTH
                  value: "true"
                - name: ROLLSERVE_CAPACITY_TIMEOUT_SECONDS
                  value: "1800"
                - name: ROLLSERVE_DATA_PORT
                  value: "9100"
                - name: ROLLSERVE_DRAFTS
                  value: "true"
                - name: ROLLSERVE_DTYPE
                  value: "auto"
                - name: ROLLSERVE_ENGINE_ARGS
                  value: "{}"
                - name: ROLLSERVE_ENGINE_LOG_FILE
                  value: "/proc/1/fd/2"
                - name: ROLLSERVE_EXPERT_ADAPTERS
                  value: "false"
                - name: ROLLSERVE_FULL_WEIGHTS
                  value: "false"
                - name: ROLLSERVE_GRPC_PORT
                  value: "9000"
                - name: ROLLSERVE_HANG_TIMEOUT_SECONDS
                  value: "180"
                - name: ROLLSERVE_HOST
                  value: "0.0.0.0"
                - name: ROLLSERVE_IMAGE_HOSTS
                  value: "[]"
                - name: ROLLSERVE_KEEP_EPISODE_SECONDS
                  value: "3600"
                - name: ROLLSERVE_KEEP_IDLE_SECONDS
                  value: "120"
                - name: ROLLSERVE_KEEP_VERSIONS
                  value: "8"
                - name: ROLLSERVE_LOG_FILE
                  value: "/proc/1/fd/1"
                - name: ROLLSERVE_LONGEST_ROLLOUT_SECONDS
                  value: "600"
                - name: ROLLSERVE_MAX_LORA_RANK
                  value: "32"
                - name: ROLLSERVE_MAX_LORAS
                  value: "8"
                - name: ROLLSERVE_MAX_QUEUED_SAMPLES
                  value: "262144"
                - name: ROLLSERVE_MIN_REPLICAS
                  value: "1"
                - name: ROLLSERVE_MODEL
                  value: "Qwen/Qwen2.5-7B-Instruct"
                - name: ROLLSERVE_PORT
                  value: "8000"
                - name: ROLLSERVE_SELF_CHECK
                  value: "true"
                - name: ROLLSERVE_STORE
                  value: "/store"
                - name: ROLLSERVE_TENSOR_PARALLEL_SIZE
                  value: "1"
                - name: ROLLSERVE_TRUST_REMOTE_CODE
                  value: "false"
                - name: ROLLSERVE_TUNED
                  value: "true"
                - {name: HOME, value: /tmp}
                - {name: HF_HOME, value: /models}
                - {name: VLLM_CACHE_ROOT, value: /compiled/vllm}
                - {name: TRITON_CACHE_DIR, value: /compiled/triton}
                - {name: FLASHINFER_WORKSPACE_BASE, value: /compiled/flashinfer}
                - {name: VLLM_NO_USAGE_STATS, value: "1"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_SERVE_GRPC_MAX_MESSAGE_SIZE, value: "268435456"}
                - {name: RAY_max_direct_call_object_size, value: "9437184"}
                - {name: MALLOC_MMAP_THRESHOLD_, value: "33554432"}
                - {name: MALLOC_TOP_PAD_, value: "67108864"}
                - {name: MALLOC_TRIM_THRESHOLD_, value: "134217728"}
                - {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: rollserve.fleet.proxy.http_middleware}
                - {name: RAY_worker_niceness, value: "0"}
                - {name: RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT, value: "120"}
                - {name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S, value: "60"}
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "120"}
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                - {name: RAY_process_group_cleanup_enabled, value: "1"}
              ports:
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 9000}
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
                - {name: autoscaler, mountPath: /tmp/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
                - {name: models, mountPath: /models}
                - {name: built-in-keys, mountPath: /built-in-keys}
                - {name: store, mountPath: /store}
          volumes:
            - {name: tmp, emptyDir: {}}
            - name: built-in-keys
              secret: {secretName: "rollserve-keys"}
            - {name: autoscaler, configMap: {name: rollserve-autoscaler, optional: true}}
            - name: models
              emptyDir: {}
            - name: store
              persistentVolumeClaim:
                claimName: "rollserve-store"
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 10000
        scaleStrategy: {}
        rayStartParams:
          num-cpus: "0"
          num-gpus: "1"
          resources: '"{\"replica\": 1}"'
        template:
          metadata:
            labels:
              app.kubernetes.io/component: gpu
              app.kubernetes.io/instance: rollserve
              app.kubernetes.io/part-of: rollserve
              rollserve/generation: 6db46f4095846bb9
            annotations:
              rollserve/checksum: 16405acccf129c03
          spec:
            enableServiceLinks: false
            securityContext:
              runAsNonRoot: true
              runAsUser: 10001
              runAsGroup: 10001
              fsGroup: 10001
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile: {type: RuntimeDefault}
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 630
            affinity: {"podAntiAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":[{"labelSelector":{"matchLabels":{"app.kubernetes.io/component":"gpu","app.kubernetes.io/instance":"rollserve","app.kubernetes.io/part-of":"rollserve","rollserve/generation":"6db46f4095846bb9"}},"topologyKey":"kubernetes.io/hostname"}]}}
            tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"}]
            containers:
              - name: ray
                image: "rollserve:0.3.0-ray2.53.0-cu126"
                imagePullPolicy: IfNotPresent
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                  readOnlyRootFilesystem: true
                resources: {"limits":{"memory":"32Gi","nvidia.com/gpu":"1"},"requests":{"cpu":"4","ephemeral-storage":"20Gi","memory":"32Gi"}}
                env:
                  - name: ROLLSERVE_ADMIN_KEY_FILE
                    value: "/built-in-keys/admin-key"
                  - name: ROLLSERVE_API_KEY_FILE
                    value: "/built-in-keys/api-key"
                  - name: ROLLSERVE_ASYNC_SCHEDULING
                    value: "true"
                  - name: ROLLSERVE_AUTH
                    value: "true"
                  - name: ROLLSERVE_CAPACITY_TIMEOUT_SECONDS
                    value: "1800"
                  - name: ROLLSERVE_DATA_PORT
                    value: "9100"
                  - name: ROLLSERVE_DRAFTS
                    value: "true"
                  - name: ROLLSERVE_DTYPE
                    value: "auto"
                  - name: ROLLSERVE_ENGINE_ARGS
                    value: "{}"
                  - name: ROLLSERVE_ENGINE_LOG_FILE
                    value: "/proc/1/fd/2"
                  - name: ROLLSERVE_EXPERT_ADAPTERS
                    value: "false"
                  - name: ROLLSERVE_FULL_WEIGHTS
                    value: "false"
                  - name: ROLLSERVE_GRPC_PORT
                    value: "9000"
                  - name: ROLLSERVE_HANG_TIMEOUT_SECONDS
                    value: "180"
                  - name: ROLLSERVE_HOST
                    value: "0.0.0.0"
                  - name: ROLLSERVE_IMAGE_HOSTS
                    value: "[]"
                  - name: ROLLSERVE_KEEP_EPISODE_SECONDS
                    value: "3600"
                  - name: ROLLSERVE_KEEP_IDLE_SECONDS
                    value: "120"
                  - name: ROLLSERVE_KEEP_VERSIONS
                    value: "8"
                  - name: ROLLSERVE_LOG_FILE
                    value: "/proc/1/fd/1"
                  - name: ROLLSERVE_LONGEST_ROLLOUT_SECONDS
                    value: "600"
                  - name: ROLLSERVE_MAX_LORA_RANK
                    value: "32"
                  - name: ROLLSERVE_MAX_LORAS
                    value: "8"
                  - name: ROLLSERVE_MAX_QUEUED_SAMPLES
                    value: "262144"
                  - name: ROLLSERVE_MIN_REPLICAS
                    value: "1"
                  - name: ROLLSERVE_MODEL
                    value: "Qwen/Qwen2.5-7B-Instruct"
                  - name: ROLLSERVE_PORT
                    value: "8000"
                  - name: ROLLSERVE_SELF_CHECK
                    value: "true"
                  - name: ROLLSERVE_STORE
                    value: "/store"
                  - name: ROLLSERVE_TENSOR_PARALLEL_SIZE
                    value: "1"
                  - name: ROLLSERVE_TRUST_REMOTE_CODE
                    value: "false"
                  - name: ROLLSERVE_TUNED
                    value: "true"
                  - {name: HOME, value: /tmp}
                  - {name: HF_HOME, value: /models}
                  - {name: VLLM_CACHE_ROOT, value: /compiled/vllm}
                  - {name: TRITON_CACHE_DIR, value: /compiled/triton}
                  - {name: FLASHINFER_WORKSPACE_BASE, value: /compiled/flashinfer}
                  - {name: VLLM_NO_USAGE_STATS, value: "1"}
                  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                  - {name: RAY_SERVE_GRPC_MAX_MESSAGE_SIZE, value: "268435456"}
                  - {name: RAY_max_direct_call_object_size, value: "9437184"}
                  - {name: MALLOC_MMAP_THRESHOLD_, value: "33554432"}
                  - {name: MALLOC_TOP_PAD_, value: "67108864"}
                  - {name: MALLOC_TRIM_THRESHOLD_, value: "134217728"}
                  - {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: rollserve.fleet.proxy.http_middleware}
                  - {name: RAY_worker_niceness, value: "0"}
                  - {name: RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT, value: "120"}
                  - {name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S, value: "60"}
                  - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "120"}
                  - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                  - {name: RAY_process_group_cleanup_enabled, value: "1"}
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: serve-grpc, containerPort: 9000}
                lifecycle:
                  preStop:
                    exec: {command: [python, -m, rollserve.fleet.leaving, "600"]}
                volumeMounts:
                  - {name: tmp, mountPath: /tmp}
                  - {name: models, mountPath: /models}
                  - {name: compiled, mountPath: /compiled}
            volumes:
              - {name: tmp, emptyDir: {}}
              - name: models
                emptyDir: {}
              - name: compiled
                emptyDir: {}
      - groupName: ingress
        replicas: 0
        minReplicas: 0
        maxReplicas: 10000
        scaleStrategy: {}
        rayStartParams:
          num-cpus: "0"
          num-gpus: "0"
          resources: '"{\"ingress\": 1}"'
        template:
          metadata:
            labels:
              app.kubernetes.io/component: ingress
              app.kubernetes.io/instance: rollserve
              app.kubernetes.io/part-of: rollserve
              rollserve/generation: 6db46f4095846bb9
            annotations:
              rollserve/checksum: bb5bb1b3a77487ee
          spec:
            enableServiceLinks: false
            securityContext:
              runAsNonRoot: true
              runAsUser: 10001
              runAsGroup: 10001
              fsGroup: 10001
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile: {type: RuntimeDefault}
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 630
            containers:
              - name: ray
                image: "rollserve:0.3.0-ray2.53.0-cu126"
                imagePullPolicy: IfNotPresent
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                  readOnlyRootFilesystem: true
                resources: {"limits":{"memory":"8Gi"},"requests":{"cpu":"2","memory":"8Gi"}}
                env:
                  - name: ROLLSERVE_ADMIN_KEY_FILE
                    value: "/built-in-keys/admin-key"
                  - name: ROLLSERVE_API_KEY_FILE
                    value: "/built-in-keys/api-key"
                  - name: ROLLSERVE_ASYNC_SCHEDULING
                    value: "true"
                  - name: ROLLSERVE_AUTH
                    value: "true"
                  - name: ROLLSERVE_CAPACITY_TIMEOUT_SECONDS
                    value: "1800"
                  - name: ROLLSERVE_DATA_PORT
                    value: "9100"
                  - name: ROLLSERVE_DRAFTS
                    value: "true"
                  - name: ROLLSERVE_DTYPE
                    value: "auto"
                  - name: ROLLSERVE_ENGINE_ARGS
                    value: "{}"
                  - name: ROLLSERVE_ENGINE_LOG_FILE
                    value: "/proc/1/fd/2"
                  - name: ROLLSERVE_EXPERT_ADAPTERS
                    value: "false"
                  - name: ROLLSERVE_FULL_WEIGHTS
                    value: "false"
                  - name: ROLLSERVE_GRPC_PORT
                    value: "9000"
                  - name: ROLLSERVE_HANG_TIMEOUT_SECONDS
                    value: "180"
                  - name: ROLLSERVE_HOST
                    value: "0.0.0.0"
                  - name: ROLLSERVE_IMAGE_HOSTS
                    value: "[]"
                  - name: ROLLSERVE_KEEP_EPISODE_SECONDS
                    value: "3600"
                  - name: ROLLSERVE_KEEP_IDLE_SECONDS
                    value: "120"
                  - name: ROLLSERVE_KEEP_VERSIONS
                    value: "8"
                  - name: ROLLSERVE_LOG_FILE
                    value: "/proc/1/fd/1"
                  - name: ROLLSERVE_LONGEST_ROLLOUT_SECONDS
                    value: "600"
                  - name: ROLLSERVE_MAX_LORA_RANK
                    value: "32"
                  - name: ROLLSERVE_MAX_LORAS
                    value: "8"
                  - name: ROLLSERVE_MAX_QUEUED_SAMPLES
                    value: "262144"
                  - name: ROLLSERVE_MIN_REPLICAS
                    value: "1"
                  - name: ROLLSERVE_MODEL
                    value: "Qwen/Qwen2.5-7B-Instruct"
                  - name: ROLLSERVE_PORT
                    value: "8000"
                  - name: ROLLSERVE_SELF_CHECK
                    value: "true"
                  - name: ROLLSERVE_STORE
                    value: "/store"
                  - name: ROLLSERVE_TENSOR_PARALLEL_SIZE
                    value: "1"
                  - name: ROLLSERVE_TRUST_REMOTE_CODE
                    value: "false"
                  - name: ROLLSERVE_TUNED
                    value: "true"
                  - {name: HOME, value: /tmp}
                  - {name: HF_HOME, value: /models}
                  - {name: VLLM_CACHE_ROOT, value: /compiled/vllm}
                  - {name: TRITON_CACHE_DIR, value: /compiled/triton}
                  - {name: FLASHINFER_WORKSPACE_BASE, value: /compiled/flashinfer}
                  - {name: VLLM_NO_USAGE_STATS, value: "1"}
                  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                  - {name: RAY_SERVE_GRPC_MAX_MESSAGE_SIZE, value: "268435456"}
                  - {name: RAY_max_direct_call_object_size, value: "9437184"}
                  - {name: MALLOC_MMAP_THRESHOLD_, value: "33554432"}
                  - {name: MALLOC_TOP_PAD_, value: "67108864"}
                  - {name: MALLOC_TRIM_THRESHOLD_, value: "134217728"}
                  - {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: rollserve.fleet.proxy.http_middleware}
                  - {name: RAY_worker_niceness, value: "0"}
                  - {name: RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT, value: "120"}
                  - {name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S, value: "60"}
                  - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "120"}
                  - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                  - {name: RAY_process_group_cleanup_enabled, value: "1"}
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: serve-grpc, containerPort: 9000}
                lifecycle:
                  preStop:
                    exec: {command: [python, -m, rollserve.fleet.leaving, "600"]}
                volumeMounts:
                  - {name: tmp, mountPath: /tmp}
                  - {name: models, mountPath: /models}
                  - {name: built-in-keys, mountPath: /built-in-keys}
            volumes:
              - {name: tmp, emptyDir: {}}
              - name: built-in-keys
                secret: {secretName: "rollserve-keys"}
              - name: models
                emptyDir: {}
