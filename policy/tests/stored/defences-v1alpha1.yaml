apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: a, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: a}]
  rules:
    - {name: tokens, cost: {llmTokens: Total}, limits: [{fixedWindow: {rate: 1000/day}}]}
    - {name: header, cost: {responseHeader: x-cost, estimate: 5}, limits: [{tokenBucket: {rate: 10/s}}]}
---
apiVersion: weir.dev/v1alpha1
kind: CircuitBreakerPolicy
metadata: {name: a, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: a}]
  trip: {errorPercent: 40, slowCalls: {longerThan: 1s}, consecutiveErrors: 5, errorCount: 50}
  timeout: 3s
  outlierDetection: {}
  connectionPool: {maxRequests: 10}
---
apiVersion: weir.dev/v1alpha1
kind: DegradePolicy
metadata: {name: a, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: a}]
  level: 1
  until: "2030-01-01T00:00:00Z"
  escalate:
    - {level: 1, watch: {kind: Service, name: b}, requestRateAbove: 50/s}
    - {level: 2, p99LatencyAbove: 800ms}
    - {level: 3, errorPercentAbove: 30}
    - {level: 2, breakerOpen: a}
  protect: [{path: {prefix: /pay}}]
  rules:
    - name: answer
      when: {events: [BreakerOpen, RateLimited, UpstreamError]}
      fallback: [{stale: {}}, {respond: {status: 200, body: "[]", grpcCode: NOT_FOUND}}]
    - name: pass
      when: {levelAtLeast: 1}
      fallback: [{reroute: {service: b, port: 80, model: small}}, {signal: {}}]
