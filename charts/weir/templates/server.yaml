{{- $self := list . "server" }}
{{- $server := .Values.server }}
{{- $redis := include "weir.redis" . | fromYaml }}
{{- $replicas := include "weir.serverReplicas" . | int }}
{{- if and (or (gt $replicas 1) $server.autoscaling.enabled) (not (or $redis.args $server.countPerReplica)) }}
{{- fail "More than one server replica (server.replicas, server.autoscaling) needs Redis: set redis.url or valkey.enabled=true. Otherwise each counts in its own memory, so N replicas would admit N times each limit. server.countPerReplica=true accepts that." }}
{{- end }}
{{- if and $server.tls.requireMeshIdentity (not $server.tls.secretName) }}
{{- fail "server.tls.requireMeshIdentity needs server.tls.secretName." }}
{{- else if and $server.tls.requireMeshIdentity (eq .Values.mesh.kind "none") }}
{{- fail "server.tls.requireMeshIdentity takes only Istio's certificates, so it cannot go with mesh.kind=none." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "weir.metadata" $self | nindent 2 }}
spec:
  {{- if not $server.autoscaling.enabled }}
  replicas: {{ $replicas }}
  {{- end }}
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector:
    matchLabels: {{- include "weir.selector" $self | nindent 6 }}
  template:
    {{- include "weir.pod" $self | nindent 4 }}
      {{- /* A leaky bucket may hold a call for another 60 s. */}}
      terminationGracePeriodSeconds: {{ add $server.drainSeconds 65 }}
      containers:
        - {{- include "weir.container" $self | nindent 10 }}
          args:
            - serve
            - --cluster
            - --namespace={{ .Release.Namespace }}
            - --grpc={{ include "weir.anyAddress" . }}:8081
            - --admin={{ include "weir.anyAddress" . }}:8082
            - --max-keys={{ int64 $server.maxKeys }}
            - --drain-delay={{ $server.drainSeconds }}s
            {{- if $server.console }}
            - --console=127.0.0.1:8083
            {{- end }}
            {{- with $server.otlp }}
            - {{ print "--otlp=" . | quote }}
            {{- end }}
            {{- if $server.tls.secretName }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if $server.tls.requireMeshIdentity }}
            - --tls-client-ca=/tls/mesh.crt
            {{- end }}
            {{- range $redis.args }}
            - {{ quote . }}
            {{- end }}
          ports: [{name: grpc, containerPort: 8081}, {name: admin, containerPort: 8082}]
          volumeMounts:
            {{- if $server.tls.secretName }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $redis.sources }}
            - {name: redis, mountPath: /redis, readOnly: true}
            {{- end }}
      volumes:
        {{- with $server.tls.secretName }}
        - name: tls
          projected:
            sources:
              - secret: {name: {{ quote . }}}
              {{- if $server.tls.requireMeshIdentity }}
              - configMap: {name: istio-ca-root-cert, items: [{key: root-cert.pem, path: mesh.crt}]}
              {{- end }}
        {{- end }}
        {{- with $redis.sources }}
        - {name: redis, projected: {sources: {{ toJson . }}}}
        {{- end }}
---
# Headless, so that each proxy finds every replica.
apiVersion: v1
kind: Service
metadata: {{- include "weir.metadata" $self | nindent 2 }}
  annotations: {networking.istio.io/exportTo: {{ join "," $server.exportTo | default "~" | quote }}}
spec:
  clusterIP: None
  selector: {{- include "weir.selector" $self | nindent 4 }}
  ports: [{name: grpc, port: 8081}, {name: http-admin, port: 8082}]
{{- if $server.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "weir.metadata" $self | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: weir-server}
  minReplicas: {{ $replicas }}
  maxReplicas: {{ $server.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ $server.autoscaling.cpuPercent }}}}
{{- end }}
