# The bank's API is sometimes down. When half of the calls fail, all callers stop waiting for it, and two probes find
# out when it is back. These times are short enough to watch; the defaults are 20 calls and 30s.
apiVersion: weir.dev/v1alpha1
kind: CircuitBreakerPolicy
metadata: {name: bank, namespace: shop}
spec:
  targetRefs: [{kind: Service, name: bank}]
  minimumCalls: 4
  trip:
    errorPercent: 50
    slowCalls: {longerThan: 2s, percent: 80}
  open: {duration: 3s, maxDuration: 1m}
  halfOpen: {probes: 2}
  timeout: 5s
