# Three servers that keep their GPUs through every rollout and restart.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClaimSet
metadata:
  name: inference
spec:
  replicas: 3
  # Each server is of use on its own, so no member waits for the others.
  booking: Each
  spreadTopologyKey: kubernetes.io/hostname
  template:
    className: l40s
    count: 1
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: 3
  # An old pod ends first, and the new one takes its member.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
      annotations:
        gpu.cozystack.io/claim-set: inference
    spec:
      containers:
        - name: server
          image: vllm/vllm-openai:latest
          args: [--model, Qwen/Qwen2.5-1.5B-Instruct]
          readinessProbe:
            httpGet: {path: /health, port: 8000}
