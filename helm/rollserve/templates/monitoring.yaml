{{- $own := .Values.monitoring }}
{{- if $own.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "rollserve.metadata" (dict "root" . "name" .Release.Name "labels" $own.labels) | nindent 2 }}
spec:
  {{- /* Every pod answers for the whole fleet, so one is enough. */}}
  selector:
    matchLabels:
      {{- include "rollserve.selector" . | nindent 6 }}
      app.kubernetes.io/component: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      {{- if .Values.auth }}
      {{- /* Without a key, the metrics name no policy and no caller. */}}
      authorization: {credentials: {name: {{ include "rollserve.keysSecret" . | quote }}, key: api-key}}
      {{- end }}
{{- end }}
{{- if $own.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "rollserve.metadata" (dict "root" . "name" .Release.Name "labels" $own.labels) | nindent 2 }}
spec: {{- .Files.Get "files/rules.yaml" | replace "JOB" (printf "%s/%s" .Release.Namespace .Release.Name) | nindent 2 }}
{{- end }}
{{- if $own.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "rollserve.metadata" (dict "root" . "name" (printf "%s-dashboard" .Release.Name) "labels" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  rollserve.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
