{{- /*
KubeRay never changes a Service's type or annotations. So the chart makes it, and KubeRay only points
it at a cluster. One that KubeRay has made stays KubeRay's, until it has to change.
*/}}
{{- $own := .Values.service }}
{{- $name := printf "%s-serve-svc" .Release.Name }}
{{- $found := lookup "v1" "Service" .Release.Namespace $name }}
{{- $annotations := dig "metadata" "annotations" dict $found }}
{{- if or (not $found) (hasKey $annotations "meta.helm.sh/release-name") }}
apiVersion: v1
kind: Service
metadata: {{- include "rollserve.metadata" (dict "root" . "name" $name "annotations" $own.annotations) | nindent 2 }}
spec:
  type: {{ $own.type }}
  ports:
    - {name: serve, port: {{ int .Values.port }}}
    - {name: serve-grpc, port: {{ int .Values.grpcPort }}}
{{- else if or (ne $found.spec.type $own.type) (not (deepEqual (merge (deepCopy ($own.annotations | default dict)) $annotations) $annotations)) }}
{{- $it := printf "-n %s service %s" .Release.Namespace $name }}
{{- fail (printf "KubeRay made the Service, and would ignore this change. Hand it to Helm, and upgrade with --force-conflicts:\n  kubectl label %s app.kubernetes.io/managed-by=Helm\n  kubectl annotate %s meta.helm.sh/release-name=%s meta.helm.sh/release-namespace=%s" $it $it .Release.Name .Release.Namespace) }}
{{- end }}
