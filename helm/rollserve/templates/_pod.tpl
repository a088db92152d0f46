{{/* Kubernetes expands $(NAME) in a variable, and $$ stands for a dollar sign. */}}
{{- define "rollserve.variable" -}}
- name: {{ .name }}
  value: {{ kindIs "string" .value | ternary .value (toJson .value) | replace "$" "$$" | toJson }}
{{- end }}

{{- define "rollserve.secretVariable" -}}
- name: {{ .name }}
  valueFrom: {secretKeyRef: {name: {{ quote .secret }}, key: {{ .key }}{{ if .optional }}, optional: true{{ end }}}}
{{- end }}

{{/* The settings that change in place are not here, but in serveConfigV2. */}}
{{- define "rollserve.env" -}}
{{- $v := .Values }}
{{- $settings := pick $v "model" "servedModelName" "revision" "trustRemoteCode" "tensorParallelSize" "dtype" "maxModelLen" "maxLoraRank" "maxLoras" "expertAdapters" "maxImages" "imageHosts" "fullWeights" "speculativeConfig" "selfCheck" "asyncScheduling" "tuned" "drafts" "toolCallParser" "reasoningParser" "engineArgs" "longestRolloutSeconds" "hangTimeoutSeconds" "capacityTimeoutSeconds" "maxQueuedSamples" "host" "port" "grpcPort" "dataPort" "auth" "keysFile" "logFile" "engineLogFile" "keepVersions" "keepIdleSeconds" "keepEpisodeSeconds" }}
{{- if ($v.namedKeys).existingSecret }}
{{- $_ := set $settings "keysFile" "/keys/keys.yaml" }}
{{- end }}
{{- if $v.auth }}
{{- $_ := set $settings "apiKeyFile" ($v.apiKeyFile | default "/built-in-keys/api-key") }}
{{- $_ := set $settings "adminKeyFile" ($v.adminKeyFile | default "/built-in-keys/admin-key") }}
{{- end }}
{{- if not $v.upgrade.spareGpus }}
{{- $_ := set $settings "minReplicas" $v.minReplicas }}
{{- end }}
{{- range $name, $value := set $settings "store" ($v.store | default "/store") }}
{{- if not (kindIs "invalid" $value) }}
{{ include "rollserve.variable" (dict "name" (printf "ROLLSERVE_%s" (snakecase $name | upper)) "value" $value) }}
{{- end }}
{{- end }}
{{- /* With Redis, KubeRay cleans up in a copy of the head, after Helm has removed the Secrets. */}}
{{- if or $v.huggingFace.token $v.huggingFace.existingSecret }}
{{- $secret := $v.huggingFace.existingSecret | default (printf "%s-hugging-face" .Release.Name) }}
{{ include "rollserve.secretVariable" (dict "name" "HF_TOKEN" "optional" $v.ray.redis.address "secret" $secret "key" "token") }}
{{- end }}
- {name: HOME, value: /tmp}
- {name: HF_HOME, value: /models}
- {name: VLLM_CACHE_ROOT, value: /compiled/vllm}
- {name: TRITON_CACHE_DIR, value: /compiled/triton}
- {name: FLASHINFER_WORKSPACE_BASE, value: /compiled/flashinfer}
- {name: VLLM_NO_USAGE_STATS, value: "1"}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_SERVE_GRPC_MAX_MESSAGE_SIZE, value: "268435456"}
{{- /* A push's parts then pass through the proxy inside calls, not through shared memory. */}}
- {name: RAY_max_direct_call_object_size, value: "9437184"}
{{- /* Ray's copies of those parts then reuse memory, and do not wait for new pages. */}}
- {name: MALLOC_MMAP_THRESHOLD_, value: "33554432"}
- {name: MALLOC_TOP_PAD_, value: "67108864"}
- {name: MALLOC_TRIM_THRESHOLD_, value: "134217728"}
{{- /* This bounds what the proxy holds for readers that fall behind. */}}
- {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: rollserve.fleet.proxy.http_middleware}
{{- /* On a busy node, Ray's defaults starve its workers and then give up on them. */}}
- {name: RAY_worker_niceness, value: "0"}
- {name: RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT, value: "120"}
- {name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S, value: "60"}
- {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "120"}
{{- /* Without these two, a hung replica and its engine would keep their GPUs. */}}
- {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
- {name: RAY_process_group_cleanup_enabled, value: "1"}
{{- with $v.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "rollserve.cacheVolume" -}}
- name: {{ .name }}
  {{- if or .cache.existingClaim .cache.size }}
  persistentVolumeClaim:
    claimName: {{ .cache.existingClaim | default (printf "%s-%s" .release .name) | quote }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}

{{/*
KubeRay's own probes see only the raylet and the GCS. Nothing restarts the dashboard, through which
it deploys, or the autoscaler's container. Without either, these have the head replaced.
*/}}
{{- define "rollserve.headProbes" -}}
{{- $ask := "wget --tries 1 -T 10 -q -O /dev/null http://localhost" }}
{{- $check := printf "%s:52365/api/healthz && %s:8265/api/gcs_healthz && %s:44217/metrics" $ask $ask $ask }}
{{- range $name, $failures := dict "startupProbe" 60 "livenessProbe" 18 }}
{{ $name }}:
  exec: {command: [bash, -c, {{ printf "%s || { echo Ray, its dashboard or its autoscaler does not answer; exit 1; }" $check | quote }}]}
  periodSeconds: 5
  timeoutSeconds: 35
  failureThreshold: {{ $failures }}
{{- end }}
{{- end }}

{{- define "rollserve.affinity" -}}
{{- $v := .root.Values }}
{{- $all := deepCopy (.own.affinity | default dict) }}
{{- $fellows := include "rollserve.selector" .root | fromYaml | merge (dict "app.kubernetes.io/component" .role) }}
{{- $kind := "" }}
{{- if and (eq .role "head") (not $v.store) (eq $v.storeVolume.accessMode "ReadWriteOnce") }}
  {{- /* The first head may go anywhere, since it matches its own rule. */}}
  {{- $kind = "podAffinity" }}
{{- else if and (eq .role "gpu") $v.worker.onePerNode }}
  {{- /* An upgrade's workers may share a node with the old ones. */}}
  {{- $kind = "podAntiAffinity" }}
  {{- $_ := set $fellows "rollserve/generation" .generation }}
{{- end }}
{{- if $kind }}
  {{- $rules := get $all $kind | default dict }}
  {{- $key := "requiredDuringSchedulingIgnoredDuringExecution" }}
  {{- $rule := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $fellows) }}
  {{- $_ := set $all $kind (set $rules $key (append (get $rules $key | default list) $rule)) }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{/* Takes the root, a role (head, ingress or gpu), that role's values, its resources and a label. */}}
{{- define "rollserve.pod" -}}
{{- $v := .root.Values }}
{{- $release := .root.Release.Name }}
{{- $head := eq .role "head" }}
{{- $gpu := eq .role "gpu" }}
{{- $mountsStore := and $head (not $v.store) }}
{{- $keys := and (not $gpu) ($v.namedKeys).existingSecret }}
{{- $builtInKeys := and (not $gpu) $v.auth }}
{{- $mountsTmp := true }}
{{- range $v.volumeMounts }}
{{- $mountsTmp = and $mountsTmp (ne (clean .mountPath) "/tmp") }}
{{- end }}
{{- $labels := dict "app.kubernetes.io/component" .role "rollserve/generation" .generation }}
{{- /* KubeRay ignores a change to tolerations, and pods read a variable only as they start. */}}
{{- $checksum := list .own.tolerations $v.huggingFace.token | toJson | sha256sum | trunc 16 }}
{{- $stays := $head | ternary (dict "cluster-autoscaler.kubernetes.io/safe-to-evict" "false") dict -}}
metadata:
  labels: {{- merge $labels (include "rollserve.selector" .root | fromYaml) (.own.labels | default dict) | toYaml | nindent 4 }}
  annotations: {{- merge (dict "rollserve/checksum" $checksum) (.own.annotations | default dict) $stays | toYaml | nindent 4 }}
spec:
  {{- include "rollserve.podBasics" .root | nindent 2 }}
  {{- if $head }}
  serviceAccountName: {{ $release }}-head
  {{- else }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add (int $v.longestRolloutSeconds) 30 }}
  {{- end }}
  {{- $passed := pick .own "nodeSelector" "tolerations" "runtimeClassName" "priorityClassName" "serviceAccountName" }}
  {{- range $key, $value := set $passed "affinity" (include "rollserve.affinity" . | fromJson) }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  {{- with .own.initContainers }}
  initContainers:
    {{- range . }}
    - {{ include "rollserve.container" . }}
    {{- end }}
  {{- end }}
  containers:
    - name: ray
      {{- include "rollserve.image" .root | nindent 6 }}
      {{- include "rollserve.containerSecurity" .root | nindent 6 }}
      resources: {{ include "rollserve.resources" .resources }}
      {{- $probes := $head | ternary (include "rollserve.headProbes" . | fromYaml) dict }}
      {{- range $name, $probe := .own.probes }}
      {{- $_ := set $probes $name $probe }}
      {{- end }}
      {{- range $name, $probe := $probes }}
      {{ $name }}: {{ toJson $probe }}
      {{- end }}
      env: {{- include "rollserve.env" .root | trim | nindent 8 }}
      {{- with $v.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      ports:
        - {name: serve, containerPort: {{ int $v.port }}}
        - {name: serve-grpc, containerPort: {{ int $v.grpcPort }}}
        {{- if $head }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
      {{- if not $head }}
      lifecycle:
        {{- /* The replica then hands its samples on, and Ray leaves once the node is idle. */}}
        preStop:
          exec: {command: [python, -m, rollserve.fleet.leaving, {{ int $v.longestRolloutSeconds | quote }}]}
      {{- end }}
      volumeMounts:
        {{- if $mountsTmp }}
        - {name: tmp, mountPath: /tmp}
        {{- end }}
        {{- if $head }}
        - {name: autoscaler, mountPath: /tmp/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
        {{- end }}
        - {name: models, mountPath: /models}
        {{- if $builtInKeys }}
        - {name: built-in-keys, mountPath: /built-in-keys}
        {{- end }}
        {{- if $gpu }}
        - {name: compiled, mountPath: /compiled}
        {{- end }}
        {{- if $mountsStore }}
        - {name: store, mountPath: /store}
        {{- end }}
        {{- if $keys }}
        - {name: keys, mountPath: /keys}
        {{- end }}
        {{- range $v.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
    {{- range .own.sidecars }}
    - {{ include "rollserve.container" . }}
    {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- if $builtInKeys }}
    - name: built-in-keys
      secret: {secretName: {{ include "rollserve.keysSecret" .root | quote }}{{ if $v.ray.redis.address }}, optional: true{{ end }}}
    {{- end }}
    {{- if $head }}
    - {name: autoscaler, configMap: {name: {{ $release }}-autoscaler, optional: true}}
    {{- end }}
    {{- include "rollserve.cacheVolume" (dict "name" "models" "cache" $v.modelCache "release" $release) | nindent 4 }}
    {{- if $gpu }}
    {{- include "rollserve.cacheVolume" (dict "name" "compiled" "cache" $v.compileCache "release" $release) | nindent 4 }}
    {{- end }}
    {{- if $mountsStore }}
    - name: store
      persistentVolumeClaim:
        claimName: {{ $v.storeVolume.existingClaim | default (printf "%s-store" $release) | quote }}
    {{- end }}
    {{- with $keys }}
    - {name: keys, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- range $v.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
