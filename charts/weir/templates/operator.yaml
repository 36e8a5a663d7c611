{{- $self := list . "operator" }}
{{- $mesh := .Values.mesh }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "weir.metadata" $self | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "weir.selector" $self | nindent 6 }}
  template:
    {{- include "weir.pod" $self | nindent 4 }}
      containers:
        - {{- include "weir.container" $self | nindent 10 }}
          args:
            - operator
            - --namespace={{ .Release.Namespace }}
            - --admin={{ include "weir.anyAddress" . }}:8082
            - --owner=weir-operator
            - --mesh={{ $mesh.kind }}
            - --istio-namespace={{ $mesh.rootNamespace }}
            - --cluster-domain={{ $mesh.clusterDomain }}
            {{- with .Values.operator.namespaceBudget }}
            - --namespace-budget={{ . }}
            {{- end }}
            {{- with .Values.operator.totalBudget }}
            - --total-budget={{ . }}
            {{- end }}
            {{- range $mesh.gatewayNamespaces }}
            - --gateway-namespace={{ . }}
            {{- end }}
            {{- if .Values.server.tls.secretName }}
            - --weir-ca=/tls/ca.crt
            {{- end }}
            {{- if .Values.server.tls.requireMeshIdentity }}
            - --weir-mtls
            {{- end }}
          ports: [{name: admin, containerPort: 8082}]
      {{- with .Values.server.tls.secretName }}
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}]
      {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "weir.metadata" $self | nindent 2 }}
  # Otherwise every sidecar would gain a listener on this port.
  annotations: {networking.istio.io/exportTo: "~"}
spec:
  clusterIP: None
  selector: {{- include "weir.selector" $self | nindent 4 }}
  ports: [{name: http-admin, port: 8082}]
