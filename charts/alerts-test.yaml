# Unit tests of each chart's alerts, for `promtool test rules`. Samples are a minute apart.
rule_files: [gpuclaim-*/files/alerts.yaml]
tests:
  - name: a watch that stays broken, not one that recovers
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_watch_failing{job="gpuclaim-webhook", resource="pods"}', values: '0 1x9 0x5'}
      - {series: 'cozystack_gpu_watch_failing{job="gpuclaim-webhook", resource="nodes"}', values: '0 1 1 0x12'}
    alert_rule_test:
      - {alertname: GpuclaimViewStale, eval_time: 5m}
      - alertname: GpuclaimViewStale
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: gpuclaim-webhook, resource: pods}
            exp_annotations:
              summary: gpuclaim-webhook cannot watch pods.
              runbook: docs/monitoring.md#gpuclaimviewstale
      - {alertname: GpuclaimViewStale, eval_time: 12m}

  - name: unreadable objects, from before the first scrape or later, for an hour
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_watch_unreadable_objects_total{resource="pods"}', values: '2x200'}
      - {series: 'cozystack_gpu_watch_unreadable_objects_total{resource="nodes"}', values: '0x90 1x110'}
    alert_rule_test:
      - alertname: GpuclaimObjectsUnreadable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, resource: pods}
            exp_annotations:
              summary: gpuclaim skips pods that it cannot read.
              runbook: docs/monitoring.md#gpuclaimobjectsunreadable
      - {alertname: GpuclaimObjectsUnreadable, eval_time: 80m}
      - alertname: GpuclaimObjectsUnreadable
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: warning, resource: nodes}
            exp_annotations:
              summary: gpuclaim skips nodes that it cannot read.
              runbook: docs/monitoring.md#gpuclaimobjectsunreadable
      - {alertname: GpuclaimObjectsUnreadable, eval_time: 160m}

  - name: no leader or no controller, but not a failover
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_leader{pod="a"}', values: '1 1 0x15 stale'}
      - {series: 'cozystack_gpu_leader{pod="b"}', values: '0 0 0 1x4 0x4 1x4 stale'}
    alert_rule_test:
      - {alertname: GpuclaimNoLeader, eval_time: 2m}
      - {alertname: GpuclaimNoLeader, eval_time: 5m}
      - alertname: GpuclaimNoLeader
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No controller leads, so nothing is booked and gated pods stay gated.
              runbook: docs/monitoring.md#gpuclaimnoleader
      - {alertname: GpuclaimNoLeader, eval_time: 14m}
      - alertname: GpuclaimNoLeader
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No controller leads, so nothing is booked and gated pods stay gated.
              runbook: docs/monitoring.md#gpuclaimnoleader

  - name: refused writes, but not conflicts or one bad moment
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_writes_total{write="pin", outcome="refused"}', values: '0+1x30'}
      - {series: 'cozystack_gpu_writes_total{write="claim", outcome="conflict"}', values: '0+9x30'}
      - {series: 'cozystack_gpu_writes_total{write="claim", outcome="unknown"}', values: '0 0 5x28'}
    alert_rule_test:
      - {alertname: GpuclaimWritesFailing, eval_time: 10m}
      - alertname: GpuclaimWritesFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, write: pin}
            exp_annotations:
              summary: The controller's pin writes keep failing.
              runbook: docs/monitoring.md#gpuclaimwritesfailing

  - name: lost units, across a change of leader
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_class_lost_units{class="l40s", pod="a"}', values: '2 2 2 stale'}
      - {series: 'cozystack_gpu_class_lost_units{class="l40s", pod="b"}', values: '_ _ _ 2x5 0x3'}
      - {series: 'cozystack_gpu_class_lost_units{class="t4", pod="b"}', values: '0x12'}
    alert_rule_test:
      - {alertname: GpuclaimClaimsLost, eval_time: 4m}
      - alertname: GpuclaimClaimsLost
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, class: l40s}
            exp_annotations:
              summary: 2 claimed units of l40s have lost their GPUs.
              runbook: docs/monitoring.md#gpuclaimclaimslost
      - {alertname: GpuclaimClaimsLost, eval_time: 10m}

  - name: a queue that does not empty for an hour
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_class_waiting_units{class="l40s"}', values: '8x70'}
      - {series: 'cozystack_gpu_class_waiting_units{class="t4"}', values: '1x30 0 1x38'}
    alert_rule_test:
      - {alertname: GpuclaimClaimsWaiting, eval_time: 59m}
      - alertname: GpuclaimClaimsWaiting
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, class: l40s}
            exp_annotations:
              summary: Claims wait for 8 units of l40s.
              runbook: docs/monitoring.md#gpuclaimclaimswaiting

  - name: a budget over its limit, not at it
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_budget_used_units{budget="acme", key="total"}', values: '5x70'}
      - {series: 'cozystack_gpu_budget_limit_units{budget="acme", key="total"}', values: '4x70'}
      - {series: 'cozystack_gpu_budget_used_units{budget="acme", key="t4"}', values: '2x70'}
      - {series: 'cozystack_gpu_budget_limit_units{budget="acme", key="t4"}', values: '2x70'}
    alert_rule_test:
      - {alertname: GpuclaimBudgetExceeded, eval_time: 59m}
      - alertname: GpuclaimBudgetExceeded
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, budget: acme, key: total}
            exp_annotations:
              summary: Budget acme uses 5 units of total, which is over its limit.
              runbook: docs/monitoring.md#gpuclaimbudgetexceeded

  - name: the last webhook, not the first
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_certificate_expiry_timestamp_seconds{pod="a"}', values: '9999999 stale'}
      - {series: 'cozystack_gpu_certificate_expiry_timestamp_seconds{pod="b"}', values: '9999999x9 stale'}
    alert_rule_test:
      - {alertname: GpuclaimWebhookDown, eval_time: 8m}
      - alertname: GpuclaimWebhookDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No webhook serves, so new GPU pods, VMs and claims are refused.
              runbook: docs/monitoring.md#gpuclaimwebhookdown

  - name: one replica with an old certificate, until it is renewed
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_certificate_expiry_timestamp_seconds{pod="a"}', values: '605400x40 9999999x9'}
      - {series: 'cozystack_gpu_certificate_expiry_timestamp_seconds{pod="b"}', values: '9999999x50'}
    alert_rule_test:
      - {alertname: GpuclaimCertificateExpiring, eval_time: 20m}
      - alertname: GpuclaimCertificateExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A webhook's certificate expires within a week, or has expired.
              runbook: docs/monitoring.md#gpuclaimcertificateexpiring
      - {alertname: GpuclaimCertificateExpiring, eval_time: 45m}

  - name: 5% of slow reviews, but not 0.5%
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_admission_duration_seconds_bucket{hook="/mutate/pod", le="1"}', values: '0+190x20'}
      - {series: 'cozystack_gpu_admission_duration_seconds_bucket{hook="/mutate/pod", le="2.5"}', values: '0+200x20'}
      - {series: 'cozystack_gpu_admission_duration_seconds_bucket{hook="/mutate/pod", le="+Inf"}', values: '0+200x20'}
      - {series: 'cozystack_gpu_admission_duration_seconds_bucket{hook="/mutate/vmi", le="1"}', values: '0+199x20'}
      - {series: 'cozystack_gpu_admission_duration_seconds_bucket{hook="/mutate/vmi", le="2.5"}', values: '0+200x20'}
      - {series: 'cozystack_gpu_admission_duration_seconds_bucket{hook="/mutate/vmi", le="+Inf"}', values: '0+200x20'}
    alert_rule_test:
      - {alertname: GpuclaimAdmissionSlow, eval_time: 5m}
      - alertname: GpuclaimAdmissionSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, hook: /mutate/pod}
            exp_annotations:
              summary: More than 1% of reviews on /mutate/pod take over a second.
              runbook: docs/monitoring.md#gpuclaimadmissionslow

  - name: one review that is too large, but not refusals
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_admission_verdicts_total{hook="/mutate/pod", verdict="too_large"}', values: '0x5 1x25'}
      - {series: 'cozystack_gpu_admission_verdicts_total{hook="/mutate/pod", verdict="refused"}', values: '0+3x30'}
    alert_rule_test:
      - {alertname: GpuclaimReviewsRejected, eval_time: 4m}
      - alertname: GpuclaimReviewsRejected
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, hook: /mutate/pod, verdict: too_large}
            exp_annotations:
              summary: Reviews on /mutate/pod were rejected as too_large.
              runbook: docs/monitoring.md#gpuclaimreviewsrejected
      - {alertname: GpuclaimReviewsRejected, eval_time: 25m}

  - name: an unhealthy device, but not a restart of kubelet
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_agent_devices{node="n1", health="unhealthy"}', values: '2x15'}
      - {series: 'cozystack_gpu_agent_devices{node="n2", health="unhealthy"}', values: '0 8 8 0x12'}
      - {series: 'cozystack_gpu_agent_devices{node="n2", health="healthy"}', values: '8 0 0 8x12'}
    alert_rule_test:
      - {alertname: GpuclaimDeviceUnhealthy, eval_time: 2m}
      - alertname: GpuclaimDeviceUnhealthy
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: Node n1 has 2 unhealthy GPU devices.
              runbook: docs/monitoring.md#gpuclaimdeviceunhealthy

  - name: an agent that always fails, not one that sometimes does
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_agent_syncs_total{node="n1", outcome="failed"}', values: '0+6x20'}
      - {series: 'cozystack_gpu_agent_syncs_total{node="n2", outcome="failed"}', values: '0+1x20'}
      - {series: 'cozystack_gpu_agent_syncs_total{node="n2", outcome="unchanged"}', values: '0+5x20'}
    alert_rule_test:
      - {alertname: GpuclaimAgentFailing, eval_time: 5m}
      - alertname: GpuclaimAgentFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: The agent on n1 cannot sync, so its GPUNode is stale.
              runbook: docs/monitoring.md#gpuclaimagentfailing

  - name: a scheduler that stays down, not one that restarts
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_scheduler_up', values: '1 0 0 1x3 0x10'}
    alert_rule_test:
      - {alertname: GpuclaimSchedulerDown, eval_time: 8m}
      - alertname: GpuclaimSchedulerDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: gpuclaim's scheduler is down, so its Pending pods wait and new ones are pinned.
              runbook: docs/monitoring.md#gpuclaimschedulerdown

  - name: most of the scheduler's calls fail, not a few
    interval: 1m
    input_series:
      - {series: 'cozystack_gpu_extender_calls_total{verb="bind", outcome="answered"}', values: '0+10x20 200x30'}
      - {series: 'cozystack_gpu_extender_calls_total{verb="bind", outcome="failed"}', values: '0+1x50'}
    alert_rule_test:
      - {alertname: GpuclaimExtenderFailing, eval_time: 20m}
      - alertname: GpuclaimExtenderFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Most of the scheduler's calls to the controller fail.
              runbook: docs/monitoring.md#gpuclaimextenderfailing
