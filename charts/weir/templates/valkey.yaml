{{- if include "weir.hasValkey" . }}
{{- $self := list . "valkey" }}
{{- $key := .Values.redis.passwordKey }}
{{- $hasClaim := include "weir.hasValkeyClaim" . }}
{{- if not .Values.redis.secretName }}
{{- /* Argo CD cannot look it up and generates a new one for each sync, which the servers then set in Valkey. */}}
{{- $password := lookup "v1" "Secret" .Release.Namespace "weir-valkey" | dig "data" $key (randAlphaNum 32 | b64enc) }}
apiVersion: v1
kind: Secret
metadata: {{- include "weir.metadata" $self | nindent 2 }}
data: {{ toJson (dict $key $password) }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "weir.metadata" $self | nindent 2 }}
automountServiceAccountToken: false
---
{{- if $hasClaim }}
# A claim template could not be changed later, to name a StorageClass or to grow.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "weir.metadata" $self | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with dig "persistence" "storageClass" "" .Values.valkey }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ dig "persistence" "size" "4Gi" .Values.valkey | quote }}}}
---
{{- end }}
# A Deployment could run two pods at once after an eviction, and both would write the same file.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "weir.metadata" $self | nindent 2 }}
spec:
  replicas: 1
  serviceName: weir-valkey
  # With OrderedReady, a Pending pod would never be replaced by an upgrade.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "weir.valkeySelector" . | nindent 6 }}
  template:
    {{- include "weir.pod" $self | nindent 4 }}
      containers:
        - name: valkey
          image: {{ quote .Values.valkey.image }}
          resources: {{ toJson .Values.valkey.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          readinessProbe: {tcpSocket: {port: valkey}, periodSeconds: 1}
          env:
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "weir.valkeySecret" . | quote }}, key: {{ quote $key }}}}
          command: [valkey-server]
          args: [
            --port, "6379", --requirepass, $(PASSWORD),
            --dir, /data, --save, "", --appendonly, "yes", --appendfsync, everysec,
            --maxmemory, {{ .Values.valkey.maxMemory }}, --maxmemory-policy, noeviction]
          ports: [{name: valkey, containerPort: 6379}]
          volumeMounts: [{name: data, mountPath: /data}]
      volumes:
        - name: data
          {{- if $hasClaim }}
          persistentVolumeClaim: {claimName: weir-valkey}
          {{- else }}
          emptyDir: {}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "weir.metadata" $self | nindent 2 }}
  annotations: {networking.istio.io/exportTo: "~"}
spec:
  selector: {{- include "weir.valkeySelector" . | nindent 4 }}
  ports: [{name: tcp-valkey, port: 6379}]
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weir.metadata" $self | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "weir.selector" $self | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {{- include "weir.selector" (list . "server") | nindent 14 }}
        # For REPLICAOF, when the data moves to another Valkey pod.
        - podSelector:
            matchLabels: {{- include "weir.selector" $self | nindent 14 }}
{{- end }}
{{- end }}
