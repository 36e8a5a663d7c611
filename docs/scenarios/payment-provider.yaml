# While the provider is down, lookups get their last answer. A charge is never made up: it fails fast.
apiVersion: weir.dev/v1alpha1
kind: CircuitBreakerPolicy
metadata: {name: payments, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: payments}]
  trip: {errorPercent: 50, consecutiveErrors: 5}
  timeout: 3s
---
apiVersion: weir.dev/v1alpha1
kind: DegradePolicy
metadata: {name: payments, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: payments}]
  protect: [{path: {prefix: /charge}}]
  rules:
    - name: lookups
      when: {events: [BreakerOpen, UpstreamError]}
      fallback:
        - stale: {maxAge: 1h}
        - respond: {status: 503, body: '{"error": "Payments are delayed"}'}
