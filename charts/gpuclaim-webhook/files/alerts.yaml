# Prometheus rules about the webhook.
groups:
  - name: gpuclaim-webhook
    rules:
      - alert: GpuclaimWebhookDown
        expr: absent(cozystack_gpu_certificate_expiry_timestamp_seconds)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No webhook serves, so new GPU pods, VMs and claims are refused.
          runbook: docs/monitoring.md#gpuclaimwebhookdown

      - alert: GpuclaimCertificateExpiring
        expr: min(cozystack_gpu_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A webhook's certificate expires within a week, or has expired.
          runbook: docs/monitoring.md#gpuclaimcertificateexpiring

      - alert: GpuclaimAdmissionSlow
        expr: |
          histogram_quantile(0.99, sum by (hook, le) (rate(cozystack_gpu_admission_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 1% of reviews on {{ $labels.hook }} take over a second.
          runbook: docs/monitoring.md#gpuclaimadmissionslow

      - alert: GpuclaimReviewsRejected
        expr: |
          sum by (hook, verdict) (increase(cozystack_gpu_admission_verdicts_total{verdict=~"malformed|too_large"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Reviews on {{ $labels.hook }} were rejected as {{ $labels.verdict }}.
          runbook: docs/monitoring.md#gpuclaimreviewsrejected
