# For a Cozystack management cluster. Tenant budgets, roles and usage records need no values.
global:
  kubevirt:
    namespace: cozy-kubevirt
  exemptNamespaces: [kube-system, cozy-gpu-operator]
monitoring:
  # Only the root tenant's Grafana: the dashboard shows every tenant's use.
  grafanaDashboard:
    enabled: auto
    namespace: tenant-root
