# While the bank is down the shop has worse troubles, so recommendations are given up. The default recovery is 60s.
apiVersion: weir.dev/v1alpha1
kind: DegradePolicy
metadata: {name: recommendations, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: recommendations}]
  escalate: [{level: 1, breakerOpen: bank}]
  recoverAfter: 2s
  rules:
    - name: nothing-to-suggest
      when: {levelAtLeast: 1, events: [UpstreamError]}
      fallback: [{respond: {status: 200, body: '{"items": []}'}}]
