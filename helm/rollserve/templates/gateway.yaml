{{- $own := .Values.gateway | default dict }}
{{- range $kind, $route := dict "HTTPRoute" (list $own.restHost .Values.port) "GRPCRoute" (list $own.grpcHost .Values.grpcPort) }}
{{- with first $route }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: {{ $kind }}
metadata: {{- include "rollserve.metadata" (dict "root" $ "name" $.Release.Name) | nindent 2 }}
spec:
  parentRefs: {{ $own.parentRefs | default "" | required "a route needs gateway.parentRefs" | toJson }}
  hostnames: [{{ quote . }}]
  rules:
    - backendRefs: [{name: {{ $.Release.Name }}-serve-svc, port: {{ last $route | int }}}]
      {{- if eq $kind "HTTPRoute" }}
      timeouts: {request: 0s}
      {{- end }}
{{- end }}
{{- end }}
