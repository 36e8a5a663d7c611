{{/*
These take the chart's root. A condition renders as "true" or as nothing.
`helm upgrade --reuse-values` supplies no default for a value that the installed release lacks, so `dig` supplies it.
*/}}

{{- define "weir.hasValkey" -}}
{{- if eq (toString .Values.valkey.enabled) "auto" }}
  {{- if not (or .Values.redis.url .Values.redis.tls.secretName .Values.server.countPerReplica (not .Values.redis.passwordKey)) }}true{{ end }}
{{- else if .Values.valkey.enabled }}true{{ end }}
{{- end }}

{{- define "weir.serverReplicas" -}}
{{ .Values.server.replicas | default (ternary 1 2 (empty (or .Values.redis.url (include "weir.hasValkey" .)))) | int }}
{{- end }}

{{- define "weir.valkeySecret" }}{{ .Values.redis.secretName | default "weir-valkey" }}{{ end }}

{{/* True if the cluster can be read and has no StorageClass for the claim. `helm template` cannot read it. */}}
{{- define "weir.lacksStorageClass" -}}
{{- $name := dig "persistence" "storageClass" "" .Values.valkey }}
{{- $claim := lookup "v1" "PersistentVolumeClaim" .Release.Namespace "weir-valkey" }}
{{- $isMissing := and (lookup "v1" "Namespace" "" "default") (ne (dig "status" "phase" "" $claim) "Bound") }}
{{- range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items }}
  {{- $isDefault := eq (dig "metadata" "annotations" "storageclass.kubernetes.io/is-default-class" "" .) "true" }}
  {{- if ternary $isDefault (eq .metadata.name $name) (empty $name) }}{{ $isMissing = false }}{{ end }}
{{- end }}
{{- if $isMissing }}true{{ end }}
{{- end }}

{{/* An upgrade does not replace a working store with one whose claim cannot be bound. */}}
{{- define "weir.hasValkeyClaim" -}}
{{- if dig "persistence" "enabled" true .Values.valkey }}
  {{- $isRequested := or (dig "persistence" "storageClass" "" .Values.valkey) (lookup "v1" "PersistentVolumeClaim" .Release.Namespace "weir-valkey") }}
  {{- if or $isRequested .Release.IsInstall (not (include "weir.lacksStorageClass" .)) }}true{{ end }}
{{- end }}
{{- end }}
