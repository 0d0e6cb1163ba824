# What tenants can order: whole L40S cards.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClass
metadata:
  name: l40s
spec:
  displayName: NVIDIA L40S, whole card
  vendor: NVIDIA
  model: L40S
  mode: passthrough
  memory: 48Gi
  source:
    devicePlugin:
      # As in the allocatable of `kubectl describe node`.
      resourceName: nvidia.com/AD102GL_L40S
