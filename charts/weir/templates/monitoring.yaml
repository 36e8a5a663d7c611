{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: weir
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: weir}}
  # A rule's namespace label is its policy's, and must not be replaced by Weir's own.
  endpoints: [{port: http-admin, honorLabels: true}]
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: weir
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.prometheusRule.labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: weir-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.dashboard.labels }}
data:
  weir.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
