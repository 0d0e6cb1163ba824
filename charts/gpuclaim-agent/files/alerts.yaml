# Prometheus rules about the agent.
groups:
  - name: gpuclaim-agent
    rules:
      - alert: GpuclaimDeviceUnhealthy
        expr: max by (node) (cozystack_gpu_agent_devices{health="unhealthy"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} has {{ $value }} unhealthy GPU devices.
          runbook: docs/monitoring.md#gpuclaimdeviceunhealthy

      - alert: GpuclaimAgentFailing
        expr: |
          sum by (node) (rate(cozystack_gpu_agent_syncs_total{outcome="failed"}[5m])) > 0
            unless sum by (node) (rate(cozystack_gpu_agent_syncs_total{outcome!="failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} cannot sync, so its GPUNode is stale.
          runbook: docs/monitoring.md#gpuclaimagentfailing
