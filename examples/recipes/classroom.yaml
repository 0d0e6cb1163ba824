# A desktop for each student. The GPUs stay reserved between lessons, until the term ends.
apiVersion: pool.kubevirt.io/v1beta1
kind: VirtualMachinePool
metadata:
  name: classroom
spec:
  replicas: 3
  selector:
    matchLabels: {pool: classroom}
  virtualMachineTemplate:
    metadata:
      labels: {pool: classroom}
    spec:
      runStrategy: Halted
      template:
        metadata:
          annotations:
            gpu.cozystack.io/claim-set: classroom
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
# The set comes second, so that its members are booked on nodes that can run the VMs.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClaimSet
metadata:
  name: classroom
spec:
  replicas: 3
  template:
    className: l40s
    count: 1
    expiresAt: "2035-06-30T18:00:00Z"
