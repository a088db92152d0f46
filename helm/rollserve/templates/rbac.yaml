{{- $release := .Release.Name -}}
{{- /* KubeRay gives this account the rights that Ray's autoscaler needs. Workers have none. */ -}}
{{- /* With Redis it outlives the release, since KubeRay then cleans up under it. */ -}}
{{- $kept := empty .Values.ray.redis.address | ternary dict (dict "helm.sh/resource-policy" "keep") -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "rollserve.metadata" (dict "root" . "name" (printf "%s-head" $release) "annotations" (merge $kept (.Values.serviceAccount.annotations | default dict))) | nindent 2 }}
{{- $subjects := dict "viewer" (concat .Values.rbac.viewers .Values.rbac.trainers .Values.rbac.doctors | uniq) "trainer" .Values.rbac.trainers }}
{{- range $role, $bound := $subjects }}
{{- if $bound }}
{{- $name := printf "%s-%s" $release $role }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "rollserve.metadata" (dict "root" $ "name" $name) | nindent 2 }}
rules:
  {{- if eq $role "viewer" }}
  - {apiGroups: [ray.io], resources: [rayservices], resourceNames: [{{ quote $release }}], verbs: [get]}
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, pods/log], verbs: [get]}
  {{- else }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "rollserve.keysSecret" $ | quote }}], verbs: [get]}
  - {apiGroups: [""], resources: [services], resourceNames: [{{ $release }}-serve-svc], verbs: [get]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses], resourceNames: [{{ $release }}-rest, {{ $release }}-grpc], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "rollserve.metadata" (dict "root" $ "name" $name) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ toJson $bound }}
{{- end }}
{{- end }}
{{- with .Values.rbac.doctors }}
{{- $name := printf "rollserve:%s:%s:doctor" $.Release.Namespace $release }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $name }}
  labels: {{- include "rollserve.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], resourceNames: [rayservices.ray.io], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $name }}
  labels: {{- include "rollserve.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects: {{ toJson . }}
{{- end }}
