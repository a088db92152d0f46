apiVersion: v1
kind: Pod
metadata: {{- include "rollserve.metadata" (dict "root" . "name" (printf "%s-test" .Release.Name) "annotations" (dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation")) | nindent 2 }}
spec:
  {{- include "rollserve.podBasics" . | nindent 2 }}
  restartPolicy: Never
  automountServiceAccountToken: false
  containers:
    - name: rollout
      {{- include "rollserve.image" . | nindent 6 }}
      {{- include "rollserve.containerSecurity" . | nindent 6 }}
      resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 256Mi}}
      command:
        - python
        - -c
        - |
          import os, rollserve
          for name in ("REST", "GRPC"):
              with rollserve.Client(os.environ[name], retry_seconds={{ int .Values.capacityTimeoutSeconds }}) as client:
                  (sample,) = client.rollout(["Hello"], max_tokens=4, ignore_eos=True)[0].samples
              print(name, sample.token_ids, sample.logprobs)
              assert len(sample.token_ids) == len(sample.logprobs) == 4
      env:
        - {name: REST, value: {{ include "rollserve.url" . | quote }}}
        - {name: GRPC, value: "grpc://{{ .Release.Name }}-serve-svc.{{ .Release.Namespace }}.svc:{{ int .Values.grpcPort }}"}
        {{- if .Values.auth }}
        {{- include "rollserve.secretVariable" (dict "name" "ROLLSERVE_API_KEY" "secret" (include "rollserve.keysSecret" .) "key" "api-key") | nindent 8 }}
        {{- end }}
