# A VM on the claim in claim.yaml. It lists no GPUs itself, and has the claim's after every start.
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: trainer
spec:
  runStrategy: Always
  template:
    metadata:
      annotations:
        # On the template: KubeVirt does not pass on the VM's own annotations.
        gpu.cozystack.io/claims: train
    spec:
      domain:
        cpu: {cores: 4}
        memory: {guest: 16Gi}
        devices:
          disks:
            - name: root
              disk: {bus: virtio}
      volumes:
        - name: root
          containerDisk: {image: "quay.io/containerdisks/ubuntu:24.04"}
