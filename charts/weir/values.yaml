image:
  # Build the image from the Dockerfile, and push it where your cluster can pull it.
  repository: weir
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

crds:
  # Install and upgrade the CRDs. Uninstalling keeps them, and so keeps your policies.
  install: true

mesh:
  # auto configures Istio once its CRDs exist, istio insists on it, and none is for plain Envoy.
  kind: auto
  rootNamespace: istio-system
  clusterDomain: cluster.local
  # Sidecars believe workloads in these namespaces about their client's address. The default is the root namespace.
  gatewayNamespaces: []

# Set this where pods have IPv6 addresses.
ipv6: false

log:
  format: json
  level: info

# An existing Redis 7 or Valkey, in which all replicas share their counters.
redis:
  # redis://[USER@]HOST[:PORT][/DB], redis+sentinel://HOST,HOST/MASTER[/DB] or redis+cluster://HOST,HOST.
  # Start it with rediss for TLS.
  url: ""
  # A Secret that holds the passwords, and its keys. Leave a key empty where there is no password.
  secretName: ""
  passwordKey: password
  sentinelPasswordKey: ""
  sentinelUser: ""
  tls:
    # A Secret with ca.crt, to trust in place of the system's authorities.
    secretName: ""
    # Show Redis that Secret's tls.crt and tls.key.
    clientCertificate: false
  # Installations with the same prefix in one Redis share the counters of policies with the same name.
  prefix: weir
  # The longest that a check waits for Redis.
  timeout: 100ms

# In place of redis.url, one Valkey on a volume. Its password is generated, unless redis.secretName has one.
valkey:
  # auto installs it unless redis.url or server.countPerReplica is set. false gives one server that counts in memory.
  enabled: auto
  image: valkey/valkey:9.1.0
  persistence:
    # Without a volume, quotas are reset when Valkey's pod is deleted.
    enabled: true
    # Empty selects the cluster's default.
    storageClass: ""
    # Keep it above six times maxMemory, for the append-only file and its rewrite.
    size: 4Gi
  # Keep the memory limit above twice this: a rewrite of the append-only file can copy every page.
  maxMemory: 512mb
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 1280Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

server:
  # The default is 2 with Redis or Valkey, and otherwise 1. More than one, and autoscaling, need one of them.
  replicas: null
  # With neither, N replicas admit up to N times each limit. Set this to accept that.
  countPerReplica: false
  # Counters in memory may take 64 bytes for each of these, and at most a third of the memory limit.
  maxKeys: 4000000
  # How long a stopping replica goes on serving. It must outlast your cluster's DNS cache.
  drainSeconds: 35
  # The namespaces whose sidecars get Istio's own cluster and listeners for the server. Weir's filters need none.
  exportTo: []
  # Serve the console on the pod's loopback, where only kubectl port-forward reaches it.
  console: true
  # An OTLP/gRPC collector, as http://HOST:4317, for a span of each call that its proxy traces.
  otlp: ""
  tls:
    # A Secret with tls.crt and tls.key for weir-server.NAMESPACE.svc.DOMAIN, and ca.crt that signed them.
    secretName: ""
    # Take only callers that show a certificate from the mesh.
    requireMeshIdentity: false
  autoscaling:
    enabled: false
    maxReplicas: 4
    cpuPercent: 60
  # The server sizes its counters, connection buffers and caches from the memory limit.
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 1280Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

operator:
  replicas: 2
  # The most server memory that one namespace's policies may take. An edit that exceeds it is refused.
  namespaceBudget: 64Mi
  # The same for all namespaces together. Keep it under a quarter of the server's memory limit.
  totalBudget: 320Mi
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 1Gi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the gRPC port. A proxy that is left out is not limited. Empty allows all.
  grpcFrom: []
  # Peers that may read metrics. Empty allows all. weir top and weir explain need the API server among them.
  metricsFrom: []

serviceMonitor:
  enabled: false
  labels: {}

# The rules in files/alerts.yaml, for the Prometheus operator.
prometheusRule:
  enabled: false
  labels: {}

# files/dashboard.json, in a ConfigMap that Grafana's sidecar picks up.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
