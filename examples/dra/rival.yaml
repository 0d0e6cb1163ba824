# A pod that asks Kubernetes for a card directly, with no GPUClaim.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: v1
kind: Pod
metadata:
  name: rival
spec:
  nodeSelector: {kubernetes.io/hostname: dra-1}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: one-gpu}
  containers:
    - name: main
      image: nvcr.io/nvidia/cuda:12.8.0-base-ubuntu24.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
