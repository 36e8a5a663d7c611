# For an Envoy whose rate-limit filter and descriptors you write yourself, with `domain: edge`.
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: edge, namespace: shop}
spec:
  domain: edge
  rules:
    - name: per-user
      descriptor: [{key: user}]
      limits: [{fixedWindow: {rate: 100/min}}]
    - name: partner
      descriptor: [{key: user, value: acme}]
      limits: [{tokenBucket: {rate: 1000/s}}]
