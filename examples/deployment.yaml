# A server that keeps its GPU through restarts and rollouts.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClaim
metadata:
  name: serve
spec:
  className: l40s
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
spec:
  # A claim has one consumer at a time, so the old pod must end before the new one starts.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: serve}
  template:
    metadata:
      labels: {app: serve}
      annotations:
        gpu.cozystack.io/claims: serve
    spec:
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sleep, infinity]
