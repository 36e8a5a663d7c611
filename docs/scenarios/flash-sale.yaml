# Checkout and recommendations share a database that takes 200 requests a second. In a rush, checkout gets all of it.
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: checkout, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: checkout}]
  rules:
    - name: capacity
      limits: [{tokenBucket: {rate: 190/s, burst: 10}}]
---
# A level takes a moment to rise. This covers that moment.
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: recommendations, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: recommendations}]
  rules:
    - name: share
      limits: [{tokenBucket: {rate: 100/s, burst: 10}}]
---
apiVersion: weir.dev/v1alpha1
kind: DegradePolicy
metadata: {name: sale-day, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: recommendations}]
  escalate:
    - {level: 1, watch: {kind: Service, name: checkout}, requestRateAbove: 50/s}
    - {level: 2, watch: {kind: Service, name: checkout}, p99LatencyAbove: 800ms}
  recoverAfter: 2m
  rules:
    - name: nothing-to-suggest
      when: {levelAtLeast: 1, events: [RateLimited]}
      fallback:
        - stale: {maxAge: 10m}
        - respond: {status: 200, body: '{"items": []}'}
        - respond: {status: 503}
