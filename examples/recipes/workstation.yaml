# A VM that keeps its GPU while it is stopped.
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: workstation
spec:
  runStrategy: Halted
  template:
    metadata:
      annotations:
        gpu.cozystack.io/claims: workstation
    spec:
      domain:
        cpu: {cores: 4}
        memory: {guest: 16Gi}
        devices:
          disks:
            - name: root
              disk: {bus: virtio}
      volumes:
        # Put your own disk and login here. A containerDisk is reset at every stop.
        - name: root
          containerDisk: {image: "quay.io/containerdisks/ubuntu:24.04"}
---
# The claim comes second, so that it is booked on a node that can run the VM.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClaim
metadata:
  name: workstation
spec:
  className: l40s
  count: 1
