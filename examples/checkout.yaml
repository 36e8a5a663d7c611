# Each API key may place 5 orders a minute and 1,000 a day, and the whole shop takes 200 a second.
# A refused order spends nothing from any of the three.
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: checkout, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: checkout}]
  rules:
    - name: per-key
      match: [{path: {prefix: /orders}, methods: [POST]}]
      except: [{clientCIDRs: [192.0.2.0/24]}]
      key: [{header: x-api-key}]
      limits:
        - slidingWindow: {rate: 5/min}
        - fixedWindow: {rate: 1000/day}
      response:
        body: '{"error":"Busy, please try again shortly"}'
    - name: whole-shop
      limits: [{tokenBucket: {rate: 200/s, burst: 400}}]
