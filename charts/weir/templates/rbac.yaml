{{- range $component := list "server" "operator" }}
{{- $self := list $ $component }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "weir.metadata" $self | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "weir.metadata" $self | nindent 2 }}
rules:
  {{- if eq $component "server" }}
  # The snapshot's chunks are named after their content, so RBAC cannot name them.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  {{- if include "weir.hasValkey" $ }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "weir.valkeySecret" $ | quote }}], verbs: [list, watch]}
  {{- end }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, delete]}
  {{- else }}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [weir-snapshot], verbs: [patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [weir-operator], verbs: [get, patch, update]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "weir.metadata" $self | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weir-{{ $component }}}
subjects: [{kind: ServiceAccount, name: weir-{{ $component }}, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
---
# Bind this to whoever may see every namespace's keys, with weir top, weir explain and the console.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: weir-look
  namespace: {{ quote .Release.Namespace }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], resourceNames: [weir-valkey], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [weir-server], verbs: [get]}
  - {apiGroups: [""], resources: [pods/proxy, pods/portforward], verbs: [get, create]}
---
# This role also owns all that the operator writes, so Kubernetes deletes every EnvoyFilter when it is uninstalled.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weir-operator
  labels: {{- include "weir.labels" (list . "operator") | nindent 4 }}
rules:
  - {apiGroups: [weir.dev], resources: [ratelimitpolicies, circuitbreakerpolicies, degradepolicies], verbs: [list, watch]}
  - apiGroups: [weir.dev]
    resources: [ratelimitpolicies/status, circuitbreakerpolicies/status, degradepolicies/status]
    verbs: [patch]
  # It asks only for those with the label weir.dev/fallback, but RBAC cannot say so.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [weir-operator], verbs: [get]}
  {{- if ne .Values.mesh.kind "none" }}
  - {apiGroups: [""], resources: [namespaces, pods, services], verbs: [list, watch]}
  - apiGroups: [networking.istio.io]
    resources: [destinationrules, gateways, serviceentries, sidecars, virtualservices]
    verbs: [list, watch]
  - {apiGroups: [networking.istio.io], resources: [envoyfilters], verbs: [list, watch, create, patch, update, delete]}
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gatewayclasses, gateways, grpcroutes, httproutes]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: weir-operator
  labels: {{- include "weir.labels" (list . "operator") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: weir-operator}
subjects: [{kind: ServiceAccount, name: weir-operator, namespace: {{ quote .Release.Namespace }}}]
{{- range $role, $verbs := dict "view" (list "get" "list" "watch") "edit" (list "create" "update" "patch" "delete") }}
---
# Whoever may {{ $role }} a namespace may {{ $role }} its policies.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weir-{{ $role }}
  labels: {rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"}
rules: [{apiGroups: [weir.dev], resources: [ratelimitpolicies, circuitbreakerpolicies, degradepolicies], verbs: {{ toJson $verbs }}}]
{{- end }}
