groups:
  - name: restride
    rules:
      - alert: RestrideDown
        expr: absent(up{job="restride"} == 1)
        for: 1m
        annotations:
          summary: No replica answers.

      - alert: RestrideCallsWaitForMemory
        expr: restride_queue_length > 0
        for: 5m
        annotations:
          summary: Calls have been queuing at {{ $labels.instance }}. Add replicas, or give each more memory.

      - alert: RestrideInternalErrors
        expr: sum by (instance) (increase(restride_calls_total{code="INTERNAL"}[5m])) > 0
        annotations:
          summary: Calls failed inside {{ $labels.instance }}. Its log has the cause.
