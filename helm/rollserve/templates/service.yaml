{{- /*
KubeRay never changes a Service's type or annotations. So the chart makes it, and KubeRay only points
it at a cluster.
*/}}
{{- $own := .Values.service }}
{{- $name := printf "%s-serve-svc" .Release.Name }}
apiVersion: v1
kind: Service
metadata: {{- include "rollserve.metadata" (dict "root" . "name" $name "annotations" $own.annotations) | nindent 2 }}
spec:
  type: {{ $own.type }}
  ports:
    - {name: serve, port: {{ int .Values.port }}}
    - {name: serve-grpc, port: {{ int .Values.grpcPort }}}
