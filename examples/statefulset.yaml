# One claim per replica: {index} is the pod's ordinal.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClaim
metadata:
  name: shard-0
spec:
  className: l40s
---
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClaim
metadata:
  name: shard-1
spec:
  className: l40s
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shard
spec:
  replicas: 2
  serviceName: shard
  selector:
    matchLabels: {app: shard}
  template:
    metadata:
      labels: {app: shard}
      annotations:
        gpu.cozystack.io/claims: "shard-{index}"
    spec:
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sleep, infinity]
