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
  annotations:
    simulator.gpu.cozystack.io/cards: nvidia.com/AD102GL_L40S=8
status:
  capacity: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/AD102GL_L40S: "8"}
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/AD102GL_L40S: "8"}
  conditions:
    - {type: Ready, status: "True"}
