# Prometheus rules about the scheduler.
groups:
  - name: gpuclaim-scheduler
    rules:
      - alert: GpuclaimSchedulerDown
        expr: max(cozystack_gpu_scheduler_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: gpuclaim's scheduler is down, so its Pending pods wait and new ones are pinned.
          runbook: docs/monitoring.md#gpuclaimschedulerdown
