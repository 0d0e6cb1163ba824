# A VM that has the same two cards after every start.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClaim
metadata:
  name: render
spec: {className: h100-vm, count: 2}
---
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: render
spec:
  runStrategy: Always
  template:
    metadata:
      annotations:
        gpu.cozystack.io/claims: render
    spec:
      domain:
        memory: {guest: 16Gi}
        devices: {}
