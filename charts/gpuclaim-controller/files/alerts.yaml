# Prometheus rules about the controller.
groups:
  # These two cover the webhook as well. In both charts, they would fire twice.
  - name: gpuclaim
    rules:
      - alert: GpuclaimViewStale
        expr: max by (job, resource) (cozystack_gpu_watch_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.job }} cannot watch {{ $labels.resource }}.'
          runbook: docs/monitoring.md#gpuclaimviewstale

      - alert: GpuclaimObjectsUnreadable
        # The second half catches objects that were there before the first scrape.
        expr: |
          sum by (resource) (
            increase(cozystack_gpu_watch_unreadable_objects_total[1h]) > 0
            or (cozystack_gpu_watch_unreadable_objects_total > 0
                unless cozystack_gpu_watch_unreadable_objects_total offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: gpuclaim skips {{ $labels.resource }} that it cannot read.
          runbook: docs/monitoring.md#gpuclaimobjectsunreadable

  - name: gpuclaim-controller
    rules:
      - alert: GpuclaimNoLeader
        expr: absent(cozystack_gpu_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, so nothing is booked and gated pods stay gated.
          runbook: docs/monitoring.md#gpuclaimnoleader

      - alert: GpuclaimExtenderFailing
        expr: |
          sum(rate(cozystack_gpu_extender_calls_total{outcome!~"answered|forwarded"}[5m]))
          > sum(rate(cozystack_gpu_extender_calls_total{outcome="answered"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most of the scheduler's calls to the controller fail.
          runbook: docs/monitoring.md#gpuclaimextenderfailing

      - alert: GpuclaimWritesFailing
        expr: sum by (write) (rate(cozystack_gpu_writes_total{outcome=~"refused|unknown"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The controller's {{ $labels.write }} writes keep failing.
          runbook: docs/monitoring.md#gpuclaimwritesfailing

      - alert: GpuclaimClaimsLost
        expr: max by (class) (cozystack_gpu_class_lost_units) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} claimed units of {{ $labels.class }} have lost their GPUs.'
          runbook: docs/monitoring.md#gpuclaimclaimslost

      - alert: GpuclaimClaimsWaiting
        expr: max by (class) (cozystack_gpu_class_waiting_units) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Claims wait for {{ $value }} units of {{ $labels.class }}.
          runbook: docs/monitoring.md#gpuclaimclaimswaiting

      - alert: GpuclaimBudgetExceeded
        expr: |
          max by (budget, key) (cozystack_gpu_budget_used_units)
            > max by (budget, key) (cozystack_gpu_budget_limit_units)
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Budget {{ $labels.budget }} uses {{ $value }} units of {{ $labels.key }}, which is over its limit.
          runbook: docs/monitoring.md#gpuclaimbudgetexceeded
