{{- include "rollserve.check" . }}
{{- $v := .Values }}
{{- $gpus := int $v.tensorParallelSize }}
{{- $memory := printf "%dGi" (mul 32 $gpus) }}
{{- $worker := deepCopy ($v.worker.resources | default (dict "requests" (dict "cpu" (toString (mul 4 $gpus)) "memory" $memory) "limits" (dict "memory" $memory))) }}
{{- $_ := set $worker "limits" (set ($worker.limits | default dict) $v.worker.gpuResource $gpus) }}
{{- /* A cluster is ready once it has Serve's minimum. Without spare GPUs, the registry keeps ours. */}}
{{- $fewest := $v.upgrade.spareGpus | ternary (int $v.minReplicas) 0 -}}
apiVersion: ray.io/v1
kind: RayService
metadata: {{- include "rollserve.metadata" (dict "root" . "name" .Release.Name) | nindent 2 }}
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
      keep_alive_timeout_s: 75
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
      template: {{- include "rollserve.pod" (dict "root" . "role" "head" "own" $v.head "resources" $v.head.resources) | nindent 8 }}
    {{- /*
    KubeRay never passes a change in a group's bounds on to a running cluster. So these bounds are
    wide and fixed, and Serve's decide: each of its replicas needs a resource that one pod has.
    */}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 10000
        rayStartParams:
          num-gpus: {{ quote $gpus }}
          resources: '"{\"replica\": 1}"'
        template: {{- include "rollserve.pod" (dict "root" . "role" "gpu" "own" $v.worker "resources" $worker) | nindent 10 }}
      - groupName: ingress
        replicas: 0
        minReplicas: 0
        maxReplicas: 10000
        rayStartParams:
          num-gpus: "0"
          resources: '"{\"ingress\": 1}"'
        template: {{- include "rollserve.pod" (dict "root" . "role" "ingress" "own" $v.ingressPods "resources" $v.ingressPods.resources) | nindent 10 }}
