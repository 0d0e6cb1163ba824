# A workstation whose GPU others may borrow while it is stopped.
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: desk
spec:
  runStrategy: Halted
  template:
    metadata:
      annotations:
        gpu.cozystack.io/claims: desk
    spec:
      domain:
        memory: {guest: 16Gi}
        devices: {}
      volumes:
        # Put your own disk and login here. A containerDisk is reset at every stop.
        - name: root
          containerDisk: {image: "quay.io/containerdisks/ubuntu:24.04"}
---
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClaim
metadata:
  name: desk
spec:
  className: l40s
  count: 1
  whenIdle: Lend
