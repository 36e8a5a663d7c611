# Exports are slow and costly. Each tenant runs two at once, and has a budget of rows for the calendar month.
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: reports, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: reports}]
  rules:
    - name: exports
      match: [{path: {prefix: /export}}]
      key: [{header: x-tenant}]
      onMissingKey: Deny
      cost: {header: x-rows}
      limits:
        - concurrency: {max: 2, leaseTimeout: 5m}
        - fixedWindow: {rate: 1000000/month}
