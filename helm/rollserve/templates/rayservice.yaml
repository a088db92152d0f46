{{- include "rollserve.check" . }}
{{- $v := .Values }}
{{- $ranks := int $v.tensorParallelSize }}
{{- $gpus := empty $v.worker.gpuResource | ternary 0 $ranks }}
{{- $memory := printf "%dGi" (mul 32 $ranks) }}
{{- $requests := dict "cpu" (mul 4 $ranks) "memory" $memory }}
{{- $downloads := not (or $v.modelCache.size $v.modelCache.existingClaim (hasPrefix "/" $v.model)) }}
{{- with add ($downloads | ternary 1 0) (empty $v.fullWeights | ternary 0 1) }}
{{- $_ := set $requests "ephemeral-storage" (printf "%dGi" (mul 20 $ranks .)) }}
{{- end }}
{{- $worker := deepCopy ($v.worker.resources | default (dict "requests" $requests "limits" (dict "memory" $memory))) }}
{{- with $v.worker.gpuResource }}
{{- $_ := set $worker "limits" (set ($worker.limits | default dict) . $gpus) }}
{{- end }}
{{- $pods := dict "head" (dict "own" $v.head "resources" $v.head.resources) "gpu" (dict "own" $v.worker "resources" $worker) "ingress" (dict "own" $v.ingressPods "resources" $v.ingressPods.resources) }}
{{- /* A label that changes whenever KubeRay builds a new cluster, and only then. */}}
{{- $generation := toJson (list $v.ray $v.head.serves) }}
{{- range $role, $pod := $pods }}
{{- $_ := set (set (set $pod "root" $) "role" $role) "generation" "none" }}
{{- $generation = cat $generation (include "rollserve.pod" $pod) | sha256sum | trunc 16 }}
{{- end }}
{{- range $pods }}
{{- $_ := set . "generation" $generation }}
{{- end }}
{{- $autoscaler := $v.ray.autoscaler | default dict }}
{{- $metadata := dict "root" . "name" .Release.Name }}
{{- with $v.queueName }}
{{- $_ := set $metadata "labels" (dict "kueue.x-k8s.io/queue-name" .) }}
{{- $_ := set $metadata "annotations" (dict "kueue.x-k8s.io/elastic-job" "true") }}
{{- end }}
{{- /* A cluster is ready once it has Serve's minimum. Without spare GPUs, the registry keeps ours. */}}
{{- $fewest := $v.upgrade.spareGpus | ternary (int $v.minReplicas) 0 -}}
apiVersion: ray.io/v1
kind: RayService
metadata: {{- include "rollserve.metadata" $metadata | nindent 2 }}
spec:
  rayClusterDeletionDelaySeconds: {{ add (int $v.longestRolloutSeconds) 60 }}
  excludeHeadPodFromServeSvc: {{ not $v.head.serves }}
  {{- if or (ne $v.service.type "ClusterIP") $v.service.annotations }}
  serveService:
    metadata: {annotations: {{ toJson $v.service.annotations }}}
    spec: {type: {{ $v.service.type }}}
  {{- end }}
  serveConfigV2: |
    http_options:
      host: {{ toJson $v.host }}
      port: {{ int $v.port }}
      keep_alive_timeout_s: 3600
    grpc_options:
      port: {{ int $v.grpcPort }}
      grpc_servicer_functions: [rollserve.api.grpc.add_services]
    logging_config: {log_level: WARNING}
    applications:
      - name: rollserve
        import_path: rollserve.fleet.app:application
        deployments:
          - name: Ingress
            num_replicas: {{ int $v.ingressReplicas }}
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
          - name: Replica
            ray_actor_options: {num_cpus: 0, num_gpus: {{ $gpus }}, resources: {replica: 1}}
            autoscaling_config:
              min_replicas: {{ $fewest }}
              max_replicas: {{ int $v.maxReplicas }}
              {{- if gt (int $v.replicas) (int $v.minReplicas) }}
              initial_replicas: {{ int $v.replicas }}
              {{- end }}
              target_ongoing_requests: {{ int $v.sequencesPerReplica }}
              downscale_delay_s: {{ toJson $v.scaleDownIdleSeconds }}
              policy: {policy_function: "rollserve.fleet.autoscaler:follow_registry"}
  rayClusterConfig:
    rayVersion: 2.53.0
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 30
      resources: {{ include "rollserve.resources" $autoscaler.resources }}
      env:
        - {name: RAY_AUTOSCALER_RECONCILE_ALLOCATE_STATUS_TIMEOUT_S, value: {{ $autoscaler.podStartSeconds | default 3600 | int | quote }}}
        - {name: BASH_ENV, value: /autoscaler/restart.sh}
      volumeMounts: [{name: autoscaler, mountPath: /autoscaler}, {name: tmp, mountPath: /tmp}]
      {{- include "rollserve.containerSecurity" . | nindent 6 }}
    {{- if $v.ray.tokenAuth }}
    authOptions: {mode: token}
    {{- end }}
    {{- with $v.ray.redis.address }}
    gcsFaultToleranceOptions:
      redisAddress: {{ quote . }}
      {{- with $v.ray.redis.passwordSecret }}
      redisPassword: {valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}}
      {{- end }}
    {{- end }}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        {{- if $v.head.serves }}
        resources: '"{\"ingress\": 1}"'
        {{- end }}
      template: {{- include "rollserve.pod" $pods.head | nindent 8 }}
    {{- /*
    KubeRay never passes a change in a group's bounds on to a running cluster. So these bounds are
    wide and fixed, and Serve's decide: each of its replicas needs a resource that one pod has.
    Nothing reserves a CPU, and Ray would start an idle process for each.
    */}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 10000
        scaleStrategy: {}
        rayStartParams:
          num-cpus: "0"
          num-gpus: {{ quote $gpus }}
          resources: '"{\"replica\": 1}"'
        template: {{- include "rollserve.pod" $pods.gpu | nindent 10 }}
      - groupName: ingress
        replicas: 0
        minReplicas: 0
        maxReplicas: 10000
        scaleStrategy: {}
        rayStartParams:
          num-cpus: "0"
          num-gpus: "0"
          resources: '"{\"ingress\": 1}"'
        template: {{- include "rollserve.pod" $pods.ingress | nindent 10 }}
