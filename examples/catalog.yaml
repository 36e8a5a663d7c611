apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: catalog, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: catalog}]
  rules:
    # Each Envoy counts this one by itself, so a flood is shed before it reaches Weir.
    - name: flood-guard
      scope: PerProxy
      limits: [{tokenBucket: {rate: 5000/s}}]
    # On trial: the metrics show whom it would refuse, and no traffic changes.
    - name: scrapers
      mode: Shadow
      match: [{path: {prefix: /search}}]
      key: [{request: ClientIP}]
      limits: [{tokenBucket: {rate: 3/min}}]
