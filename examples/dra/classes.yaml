# For containers. On a real cluster, NVIDIA's driver brings this one.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.nvidia.com
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
---
# For VMs. KubeVirt needs this config, which NVIDIA's own class for passthrough lacks.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: vfio-kubevirt.example.com
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'vfio'
  config:
    - opaque:
        driver: gpu.nvidia.com
        parameters:
          apiVersion: resource.nvidia.com/v1beta1
          kind: VfioDeviceConfig
          iommu: {backendPolicy: LegacyOnly, enableAPIDevice: true}
---
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClass
metadata:
  name: h100-vm
spec:
  vendor: NVIDIA
  model: H100
  mode: passthrough
  source:
    dra:
      driver: gpu.nvidia.com
      deviceClassName: vfio-kubevirt.example.com
      attributes: {type: vfio, deviceID: "0x2330"}
