{{/* Pods get only these: any label that changes with the chart would rebuild the cluster. */}}
{{- define "rollserve.selector" -}}
app.kubernetes.io/part-of: rollserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rollserve.labels" -}}
{{ include "rollserve.selector" . }}
app.kubernetes.io/name: rollserve
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes the root, a name, and optionally further labels and annotations. */}}
{{- define "rollserve.metadata" -}}
name: {{ .name | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- include "rollserve.labels" .root | fromYaml | merge (deepCopy (.labels | default dict)) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "rollserve.image" -}}
{{- $image := .Values.image -}}
image: {{ printf "%s%s" $image.repository (empty $image.digest | ternary (printf ":%v" $image.tag) (printf "@%v" $image.digest)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "rollserve.keysSecret" -}}
{{ .Values.existingSecret | default (printf "%s-keys" .Release.Name) }}
{{- end }}

{{- define "rollserve.url" -}}
http://{{ .Release.Name }}-serve-svc.{{ .Release.Namespace }}.svc:{{ int .Values.port }}
{{- end }}

{{- define "rollserve.podBasics" -}}
{{- /* A Service named rollserve would otherwise set ROLLSERVE_PORT to a URL. */ -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- if and .Values.runAsUser (not (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
  {{- range list "runAsUser" "runAsGroup" "fsGroup" }}
  {{ . }}: {{ int $.Values.runAsUser }}
  {{- end }}
  {{- end }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "rollserve.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: {{ ne (toString .Values.readOnlyRoot) "false" }}
{{- end }}

{{/*
KubeRay writes a new RayService back once, in its own form. If that differs from ours, it comes to
own the worker groups, and Helm 4 may no longer change them. So quantities are written as it would.
*/}}
{{- define "rollserve.resources" -}}
{{- $written := dict }}
{{- range $kind, $amounts := . }}
  {{- range $name, $amount := $amounts }}
    {{- $text := toString $amount }}
    {{- if regexMatch "^[0-9.]+$" $text }}
      {{- $millis := round (mulf (float64 $text) 1000) 0 | int64 }}
      {{- $text = mod $millis 1000 | eq 0 | ternary (toString (div $millis 1000)) (printf "%dm" $millis) }}
    {{- end }}
    {{- $_ := merge $written (dict $kind (dict $name $text)) }}
  {{- end }}
{{- end }}
{{- toJson $written }}
{{- end }}

{{- define "rollserve.container" -}}
{{ set (deepCopy .) "resources" (include "rollserve.resources" .resources | fromJson) | toJson }}
{{- end }}

{{/* What the schema cannot say, since it compares two values. */}}
{{- define "rollserve.check" -}}
{{- $v := .Values }}
{{- if gt (len .Release.Name) 47 }}
  {{- fail "KubeRay needs a release name of at most 47 characters" }}
{{- end }}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" .Release.Name) }}
  {{- fail "KubeRay needs a release name that starts with a letter and has no dots" }}
{{- end }}
{{- if gt (int $v.minReplicas) (int $v.maxReplicas) }}
  {{- fail "minReplicas is above maxReplicas" }}
{{- end }}
{{- if and (not (kindIs "invalid" $v.replicas)) (or (lt (int $v.replicas) (int $v.minReplicas)) (gt (int $v.replicas) (int $v.maxReplicas))) }}
  {{- fail "replicas must be between minReplicas and maxReplicas" }}
{{- end }}
{{- if eq (int $v.port) (int $v.grpcPort) }}
  {{- fail "port and grpcPort must differ" }}
{{- end }}
{{- if and $v.apiKey (eq (toString $v.apiKey) (toString $v.adminKey)) }}
  {{- fail "apiKey and adminKey must differ" }}
{{- end }}
{{- if and (not $v.upgrade.spareGpus) (lt (int $v.capacityTimeoutSeconds) (add (int $v.longestRolloutSeconds) 600)) }}
  {{- fail "without spare GPUs, rollouts wait for the old cluster to go: set capacityTimeoutSeconds at least 600 above longestRolloutSeconds" }}
{{- end }}
{{- range list $v.worker.resources.limits $v.worker.resources.requests }}
  {{- if hasKey (. | default dict) ($v.worker.gpuResource | default "") }}
    {{- fail "a worker's GPUs follow from tensorParallelSize; take them out of worker.resources" }}
  {{- end }}
{{- end }}
{{- end }}
