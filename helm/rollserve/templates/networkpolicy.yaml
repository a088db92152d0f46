{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "rollserve.metadata" (dict "root" . "name" .Release.Name) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "rollserve.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "rollserve.selector" . | nindent 14 }}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}, {port: {{ int .Values.port }}}]
    - ports:
        - port: {{ int .Values.port }}
        - port: {{ int .Values.grpcPort }}
        {{- with .Values.dataPort }}
        - {port: {{ int . }}, endPort: {{ add . 15 }}}
        {{- end }}
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
