{{- /* Templates, because Helm never upgrades what is in a chart's crds folder. */}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "files/*policies.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- /* Helm would refuse to install over one that was applied by hand. That one stays its owner's to upgrade. */}}
{{- $present := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- if or (not $present) (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $present | eq $.Release.Name) }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
{{- end }}
