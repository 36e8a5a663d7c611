# One of each kind, in this order. Between them they read every part of a check and of a report.
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: a, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: a}]
  rules:
    - name: parts
      match: [{path: {prefix: /a}, host: {exact: a.b}, methods: [GET]}, {clientCIDRs: [10.0.0.0/8]}]
      key: [{header: key}, {query: user}, {cookie: s}, {request: ClientIP}]
      cost: {header: rows}
      limits: [{tokenBucket: {rate: 1000000000/s}}, {concurrency: {max: 1000000, leaseTimeout: 1s}}]
    - {name: tokens, cost: {llmTokens: Total}, limits: [{slidingWindow: {rate: 1000000000/s}}]}
    - {name: stated, cost: {responseHeader: x-cost}, limits: [{fixedWindow: {rate: 1000000000/s}}]}
---
apiVersion: weir.dev/v1alpha1
kind: CircuitBreakerPolicy
metadata: {name: a, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: a}]
  minimumCalls: 1
  trip: {consecutiveErrors: 2, slowCalls: {longerThan: 1s, percent: 50}}
  open: {duration: 1s}
---
apiVersion: weir.dev/v1alpha1
kind: DegradePolicy
metadata: {name: a, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: a}]
  escalate: [{level: 1, errorPercentAbove: 30}]
  rules: [{name: a, when: {events: [BreakerOpen, UpstreamError]}, fallback: [{stale: {}}, {respond: {}}]}]
