{{- if and .Values.auth (not .Values.existingSecret) }}
{{- $name := include "rollserve.keysSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "rollserve.metadata" (dict "root" . "name" $name) | nindent 2 }}
data:
  {{- range $key, $given := dict "api-key" .Values.apiKey "admin-key" .Values.adminKey }}
  {{ $key }}: {{ $given | default "" | b64enc | default (get $kept $key) | default (randAlphaNum 43 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- with .Values.huggingFace.token }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "rollserve.metadata" (dict "root" $ "name" (printf "%s-hugging-face" $.Release.Name)) | nindent 2 }}
data:
  token: {{ b64enc . | quote }}
{{- end }}
