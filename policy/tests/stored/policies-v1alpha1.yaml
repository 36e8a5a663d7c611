# Every field that users can store. With snapshot-v1.json, this must read alike in every later release: add, never edit.
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: targets, namespace: shop}
spec:
  targetRefs:
    - {kind: Service, name: a, sectionName: http}
    - {kind: ServiceEntry, name: a}
    - {kind: Gateway, name: a}
    - {group: networking.istio.io, kind: Gateway, name: a}
    - {kind: HTTPRoute, name: a}
    - {kind: GRPCRoute, name: a}
    - {kind: VirtualService, name: a}
  failureMode: Deny
  rules:
    - name: everything
      match:
        - {path: {prefix: /a}, host: {exact: A.example}, methods: [get], grpc: {service: a.B}}
        - {headers: [{name: A, regex: a+}], query: [{name: a, present: true}], jwtClaims: [{name: a, exact: b}]}
      except: [{clientCIDRs: [192.0.2.0/24, "2001:db8::/32"], principals: [cluster.local/ns/a/sa/b]}]
      key: [{header: a}, {query: a}, {cookie: a}, {jwtClaim: a}, {request: ClientIP}, {request: Target}]
      onMissingKey: Deny
      cost: {header: a}
      limits:
        - tokenBucket: {rate: 10/s, burst: 20}
        - fixedWindow: {rate: 1000/month}
        - slidingWindow: {rate: 500/5m}
        - leakyBucket: {rate: 50/s, maxWait: 250ms}
        - concurrency: {max: 5, leaseTimeout: 1h30m}
      response: {status: 503, body: Busy, contentType: text/html, headers: [{name: a, value: b}], ruleHeader: x-rule}
    - name: local
      mode: Shadow
      scope: PerProxy
      key: [{request: Principal}, {request: Method}]
      onMissingKey: Skip
      cost: {fixed: 2}
      limits: [{tokenBucket: {rate: 10/s}}]
---
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: domain, namespace: shop}
spec:
  domain: edge
  mode: Shadow
  failureMode: Allow
  rules:
    - {name: any, descriptor: [{key: a}, {key: b, value: c*}], limits: [{fixedWindow: {rate: 1/day}}]}
    - {name: exempt, descriptor: [{key: a, value: b}], unlimited: true}
