# For the local cluster only: a node whose simulated DRA driver publishes 2 cards, each for containers and for VMs.
apiVersion: v1
kind: Node
metadata:
  name: dra-1
  labels:
    kubernetes.io/hostname: dra-1
    kubernetes.io/arch: amd64
    kubevirt.io/schedulable: "true"
    machine-type.node.kubevirt.io/q35: "true"
    host-model-cpu.node.kubevirt.io/EPYC: "true"
    cpu-model-migration.node.kubevirt.io/EPYC: "true"
  annotations:
    simulator.gpu.cozystack.io/dra-cards: 2,vfio
status:
  capacity: &resources
    cpu: "64"
    memory: 512Gi
    pods: "110"
    ephemeral-storage: 100G
    devices.kubevirt.io/kvm: 1k
    devices.kubevirt.io/tun: 1k
    devices.kubevirt.io/vhost-net: 1k
  allocatable: *resources
  conditions:
    - {type: Ready, status: "True"}
