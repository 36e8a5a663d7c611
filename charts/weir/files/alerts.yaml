groups:
  - name: weir
    rules:
      - alert: WeirStoreDown
        expr: min(weir_store_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A Weir replica cannot count in Redis, so each policy's failureMode applies.
          description: weir doctor gives the cause.
      - alert: WeirBreakerOpen
        # A failing dependency goes between open and half open, which must not start the wait again.
        expr: min by (namespace, policy) (weir_breaker_state{state="closed"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The breaker {{ $labels.namespace }}/{{ $labels.policy }} is open.
          description: weir status -n {{ $labels.namespace }} gives the cause.
      - alert: WeirDegradedTooLong
        expr: max by (namespace, policy) (weir_degrade_level) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.policy }} has been degraded for 30 minutes."
          description: weir status -n {{ $labels.namespace }} gives the cause.
      - alert: WeirPolicyNotReady
        expr: min by (kind, namespace, policy) (weir_policy_ready) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.policy }} is not in force as it is written."
          description: weir doctor -n {{ $labels.namespace }} gives the cause and the fix.
      - alert: WeirProxiesNotCalling
        expr: time() - max by (kind, namespace, policy) (weir_policy_last_called_timestamp_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No proxy has called for {{ $labels.namespace }}/{{ $labels.policy }} in an hour.
          description: If its target has traffic, that traffic is not limited. weir doctor -n {{ $labels.namespace }} says what to check.
      - alert: WeirNoOperator
        # Only the leader has the two metrics above.
        expr: absent(weir_operator_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No Weir operator leads, so edits and new switches wait.
          description: weir doctor says where to look.
