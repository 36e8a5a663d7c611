{{/* Names are fixed: a cluster has one Weir, since it serves every namespace's policies. */}}

{{/* These take a list of the chart's root and a component: server, operator or valkey. */}}
{{- define "weir.selector" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "weir.labels" -}}
{{ include "weir.selector" . }}
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/version: {{ (index . 0).Chart.AppVersion | quote }}
{{- end }}

{{- define "weir.metadata" -}}
name: weir-{{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace | quote }}
labels: {{- include "weir.labels" . | nindent 2 }}
{{- end }}

{{/* The version is left out, so that an upgrade of Weir does not restart Valkey. */}}
{{- define "weir.valkeySelector" -}}
{{ include "weir.selector" (list . "valkey") }}
app.kubernetes.io/part-of: weir-store
{{- end }}

{{- define "weir.anyAddress" }}{{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}{{ end }}

{{/* A pod template, up to its containers. */}}
{{- define "weir.pod" -}}
{{- $values := (index . 0).Values }}
{{- $own := index $values (index . 1) }}
{{- $isValkey := eq (index . 1) "valkey" -}}
metadata:
  labels:
    {{- if $isValkey }}
    {{- include "weir.valkeySelector" (index . 0) | nindent 4 }}
    app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
    {{- else }}
    {{- include "weir.labels" . | nindent 4 }}
    {{- end }}
    {{- /* Outside the mesh, no mTLS mode cuts Weir off and no policy of its own applies to it. */}}
    sidecar.istio.io/inject: "false"
    istio.io/dataplane-mode: none
  {{- /* The scheduler retries a Pending pod only after 5 minutes, so a new StorageClass must replace the pod. */}}
  {{- $class := dig "persistence" "storageClass" "" $own }}
  annotations: {{ merge (ternary (dict) (dict "weir.dev/storage-class" $class) (empty $class)) ($own.podAnnotations | default dict) | toJson }}
spec:
  serviceAccountName: weir-{{ index . 1 }}
  {{- /* A Service called weir would set variables that start with WEIR_. */}}
  enableServiceLinks: false
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  priorityClassName: {{ quote $own.priorityClassName }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
    {{- if $isValkey }}
    fsGroup: 65532
    {{- end }}
  topologySpreadConstraints:
    {{- range $key := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
    - topologyKey: {{ $key }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "weir.selector" $ | nindent 10 }}
    {{- end }}
{{- end }}

{{/* A container, up to its arguments. */}}
{{- define "weir.container" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 }}
image: "{{ $root.Values.image.repository }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}"
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
resources: {{ toJson (index $root.Values (index . 1)).resources }}
securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
readinessProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 2, timeoutSeconds: 2}
livenessProbe: {httpGet: {path: /healthz, port: admin}, periodSeconds: 10, timeoutSeconds: 5}
env:
  - {name: WEIR_POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: WEIR_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: WEIR_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
  - {name: WEIR_LOG_FORMAT, value: {{ $root.Values.log.format }}}
  - {name: WEIR_LOG_LEVEL, value: {{ $root.Values.log.level }}}
{{- end }}
