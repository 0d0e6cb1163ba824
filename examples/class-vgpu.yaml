# Half an L40S. Only namespaces labelled namespace.cozystack.io/vgpu=true may order it.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClass
metadata:
  name: l40s-24q
spec:
  vendor: NVIDIA
  model: L40S
  mode: vgpu
  profile: L40S-24Q
  memory: 24Gi
  # Idle claims wait for a cordoned node instead of moving to another.
  onCordon: Stay
  source:
    devicePlugin:
      resourceName: nvidia.com/L40S-24Q
