apiVersion: v1
kind: ConfigMap
metadata: {name: coredns, namespace: kube-system}
data:
  # The 30 s cache is the hard case for a rollout: proxies go on resolving the addresses of pods that are stopping.
  Corefile: |
    cluster.local {
      kubernetes {
        ttl 30
      }
      cache 30
      ready
    }
    . {
      template ANY ANY {
        rcode NXDOMAIN
      }
    }
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: coredns, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: coredns}
subjects: [{kind: ServiceAccount, name: coredns, namespace: kube-system}]
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns, namespace: kube-system}
spec:
  selector: {matchLabels: {app: coredns}}
  template:
    metadata: {labels: {app: coredns}}
    spec:
      serviceAccountName: coredns
      securityContext: {runAsUser: 0}
      volumes: [{name: config, configMap: {name: coredns}}]
      containers:
        - name: coredns
          image: coredns:test
          args: [-conf, /config/Corefile]
          readinessProbe: {httpGet: {path: /ready, port: 8181}, periodSeconds: 1}
          volumeMounts: [{name: config, mountPath: /config}]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  clusterIP: 10.96.0.10
  selector: {app: coredns}
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53, protocol: TCP}]
