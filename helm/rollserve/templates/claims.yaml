{{- $claims := dict "models" .Values.modelCache "compiled" .Values.compileCache }}
{{- if not .Values.store }}
{{- $_ := set $claims "store" .Values.storeVolume }}
{{- end }}
{{- range $name, $claim := $claims }}
{{- if and $claim.size (not $claim.existingClaim) }}
{{- $annotations := eq $name "store" | ternary (dict "helm.sh/resource-policy" "keep") dict }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "rollserve.metadata" (dict "root" $ "name" (printf "%s-%s" $.Release.Name $name) "annotations" $annotations) | nindent 2 }}
spec:
  accessModes: [{{ $claim.accessMode | default "ReadWriteMany" }}]
  resources: {requests: {storage: {{ quote $claim.size }}}}
  {{- with $claim.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
