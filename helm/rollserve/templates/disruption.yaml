{{- /* Pods that KubeRay owns can have only a whole number for minAvailable. */}}
{{- $v := .Values }}
{{- $ingresses := sub (int $v.ingressReplicas) ($v.head.serves | ternary 1 0) }}
{{- $roles := dict "head" (list $v.head 0) "gpu" (list $v.worker (sub (int $v.minReplicas) 1)) "ingress" (list $v.ingressPods (sub $ingresses 1)) }}
{{- range $role, $pair := $roles }}
{{- $given := (first $pair).minAvailable }}
{{- $fewest := kindIs "invalid" $given | ternary (last $pair) $given | int }}
{{- if gt $fewest 0 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "rollserve.metadata" (dict "root" $ "name" (printf "%s-%s" $.Release.Name $role)) | nindent 2 }}
spec:
  minAvailable: {{ $fewest }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rollserve.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
