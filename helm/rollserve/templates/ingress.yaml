{{- range $protocol, $port := dict "rest" .Values.port "grpc" .Values.grpcPort }}
{{- $own := get $.Values.ingress $protocol }}
{{- if $own.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "rollserve.metadata" (dict "root" $ "name" (printf "%s-%s" $.Release.Name $protocol) "annotations" $own.annotations) | nindent 2 }}
spec:
  {{- with $.Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $own.tlsSecret }}
  tls: [{hosts: [{{ quote $own.host }}], secretName: {{ quote . }}}]
  {{- end }}
  rules:
    - host: {{ quote $own.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name }}-serve-svc, port: {number: {{ int $port }}}}
{{- end }}
{{- end }}
