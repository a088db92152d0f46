{{- /* KubeRay never restarts the autoscaler's container, so its shell restarts the process. */ -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "rollserve.metadata" (dict "root" . "name" (printf "%s-autoscaler" .Release.Name)) | nindent 2 }}
data:
  {{- /* Without this file in its home, Ray asks cloud metadata addresses where it runs. */}}
  ray_bootstrap_config.yaml: "{}"
  restart.sh: |
    trap exit TERM
    ray() { while true; do env -u BASH_ENV ray "$@" & wait $!; sleep 2; done; }
