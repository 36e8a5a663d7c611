# The payment provider takes 5 calls a second and dislikes bursts, so callers queue for up to a second.
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: payments, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: payments}]
  rules:
    - name: provider-pace
      limits: [{leakyBucket: {rate: 5/s, maxWait: 1s}}]
