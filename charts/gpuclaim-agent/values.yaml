# Settings. ../gpuclaim/values.yaml explains each; give every gpuclaim release the same ones.
global:
  enabled: true
  rawResourceNames: booked
  resourceNamePrefixes: [nvidia.com/, amd.com/, gpu.intel.com/]
  resourceNames: []
  ignoredResourceNames: []
  draDrivers: [gpu.nvidia.com, gpu.amd.com, gpu.intel.com]
  exemptNamespaces: [kube-system, gpu-operator, nvidia-gpu-operator]
  whenNotReady: gate
  routeTo: gpuclaim
  lostCapacityGrace: 5m
  starvationAfter: 15m
  replanEvery: 10m
  usageRetention: 400d
  repack:
    enabled: true
  protectNodes: true
  kubevirt:
    namespace: ""
  persistentPodState:
    enabled: false
    workloads: []
  imageRegistry: ""
  imagePullSecrets: []

# Time between two looks at the hardware.
interval: 10s
# Kubelet's --root-dir.
kubeletRoot: /var/lib/kubelet
# For nodes where SELinux keeps containers from kubelet's socket, such as {type: spc_t}.
seLinuxOptions: {}

resources:
  requests: {cpu: 5m, memory: 24Mi}
  limits: {memory: 128Mi}
priorityClassName: system-node-critical
# A ResourceQuota for that class. GKE admits no pod of a critical class without one.
resourceQuota:
  enabled: true
# Narrow this to the nodes with GPUs, if they have a label.
nodeSelector:
  kubernetes.io/os: linux
# GPU nodes are often tainted.
tolerations:
  - operator: Exists

image:
  repository: gpuclaim-agent
  # Empty: the chart's appVersion.
  tag: ""
  # Takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent

# json or text.
logFormat: json
# More variables, such as RUST_LOG or OTEL_EXPORTER_OTLP_ENDPOINT.
env: []
podLabels: {}
podAnnotations: {}
affinity: {}

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# A PrometheusRule. serviceMonitor must be on too.
alerts:
  enabled: false
  labels: {}

networkPolicy:
  enabled: false
  # Peers that may read metrics. Empty: the pods of this namespace.
  metricsFrom: []
