# For the local cluster only: a node with 8 simulated cards, and the agent that reports them.
apiVersion: v1
kind: Node
metadata:
  name: gpu-1
  labels:
    kubernetes.io/hostname: gpu-1
    kubernetes.io/arch: amd64
    kubevirt.io/schedulable: "true"
    machine-type.node.kubevirt.io/q35: "true"
    host-model-cpu.node.kubevirt.io/EPYC: "true"
    cpu-model-migration.node.kubevirt.io/EPYC: "true"
  annotations:
    simulator.gpu.cozystack.io/cards: nvidia.com/AD102GL_L40S=8
status:
  capacity: &resources
    cpu: "64"
    memory: 512Gi
    pods: "110"
    nvidia.com/AD102GL_L40S: "8"
    # Every KubeVirt launcher asks for these.
    ephemeral-storage: 100G
    devices.kubevirt.io/kvm: 1k
    devices.kubevirt.io/tun: 1k
    devices.kubevirt.io/vhost-net: 1k
  allocatable: *resources
  conditions:
    - {type: Ready, status: "True"}
