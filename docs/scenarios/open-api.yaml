# An open API with two plans. x-plan must come from your authentication, and never from the client.
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: plans, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: catalog}]
  rules:
    - name: free
      except: [{headers: [{name: x-plan, exact: pro}]}]
      key: [{header: x-api-key}]
      onMissingKey: Deny
      limits: [{slidingWindow: {rate: 5/min}}, {fixedWindow: {rate: 1000/month}}]
    - name: pro
      match: [{headers: [{name: x-plan, exact: pro}]}]
      key: [{header: x-api-key}]
      limits: [{tokenBucket: {rate: 100/s, burst: 200}}]
---
apiVersion: weir.dev/v1alpha1
kind: DegradePolicy
metadata: {name: plans, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: catalog}]
  rules:
    - name: upgrade
      except: [{headers: [{name: x-plan, exact: pro}]}]
      when: {events: [RateLimited]}
      fallback: [{respond: {status: 429, body: '{"error": "The free plan is used up", "see": "/pricing"}'}}]
