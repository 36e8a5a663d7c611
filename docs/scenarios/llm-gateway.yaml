# A token budget and a number of calls at once for each key, and a breaker. While the model is down: the smaller
# one for a chat, the last answer for a lookup, and otherwise "busy".
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: llm, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: llm}]
  rules:
    - name: budget
      key: [{header: authorization}]
      cost: {llmTokens: Total}
      limits: [{fixedWindow: {rate: 100000/day}}]
    - name: at-once
      key: [{header: authorization}]
      limits: [{concurrency: {max: 4, leaseTimeout: 10m}}]
---
apiVersion: weir.dev/v1alpha1
kind: CircuitBreakerPolicy
metadata: {name: llm, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: llm}]
  trip: {errorPercent: 50, consecutiveErrors: 5}
  failures: {statuses: [429, 5xx]}
  halfOpen: {timeout: 2m}
---
apiVersion: weir.dev/v1alpha1
kind: DegradePolicy
metadata: {name: llm, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: llm}]
  rules:
    - name: smaller-model
      match: [{path: {prefix: /v1/chat}, methods: [POST]}]
      when: {events: [BreakerOpen]}
      fallback:
        - reroute: {service: llm-small, port: 80, model: small}
        - respond: {body: '{"error": "busy"}'}
    - name: busy
      when: {events: [BreakerOpen, UpstreamError]}
      fallback:
        - stale: {maxAge: 1h}
        - respond: {body: '{"error": "busy"}'}
