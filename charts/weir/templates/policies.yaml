{{- $network := .Values.networkPolicy }}
{{- range $component := list "server" "operator" }}
{{- $self := list $ $component }}
---
# A lone replica can still be evicted, since otherwise its node could never be drained.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "weir.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "weir.selector" $self | nindent 6 }}
{{- if $network.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weir.metadata" $self | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "weir.selector" $self | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - {ports: [{port: 8082}], from: {{ toJson $network.metricsFrom }}}
    {{- if eq $component "server" }}
    - {ports: [{port: 8081}], from: {{ toJson $network.grpcFrom }}}
    - ports: [{port: 8082}]
      from:
        - podSelector:
            matchLabels: {{- include "weir.selector" (list $ "operator") | nindent 14 }}
    {{- end }}
{{- end }}
{{- end }}
