# A VM that asks for a GPU by resource name, as it would without gpuclaim.
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: desktop
spec:
  runStrategy: Always
  template:
    spec:
      domain:
        memory: {guest: 8Gi}
        devices:
          gpus:
            - name: gpu0
              deviceName: nvidia.com/AD102GL_L40S
          disks:
            - name: root
              disk: {bus: virtio}
      volumes:
        - name: root
          containerDisk: {image: "quay.io/containerdisks/ubuntu:24.04"}
---
# Keeps that GPU for it. If the VM is running already, the claim takes the GPU over with no restart.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClaim
metadata:
  name: desktop
spec:
  className: l40s
  for:
    virtualMachine: desktop
