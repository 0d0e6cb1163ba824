# The namespaces labelled team=research may hold 7 whole cards, and 10 units of all classes together.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUBudget
metadata:
  name: research
spec:
  namespaceSelector:
    matchLabels: {team: research}
  limits:
    l40s: 7
    total: 10
