# Settings, shared by all components.
global:
  # false: nothing new is booked. Admission is unchanged, and held claims still start.
  enabled: true
  # A pod or VM that asks for GPUs without a claim is: booked, forbidden or allowed.
  rawResourceNames: booked
  # The resource names that the pod webhook is called for.
  resourceNamePrefixes: [nvidia.com/, amd.com/, gpu.intel.com/]
  # More names to treat as GPUs.
  resourceNames: []
  # Names under the prefixes that are no GPUs, such as NICs.
  ignoredResourceNames: []
  # The DRA drivers of GPUs. Allocations of their devices pass the webhook, and wait while it is down.
  draDrivers: [gpu.nvidia.com, gpu.amd.com, gpu.intel.com]
  # Namespaces that the webhook never sees. The release's own is always added.
  exemptNamespaces: [kube-system, gpu-operator, nvidia-gpu-operator]
  # A VM's pod whose claims are not ready waits (gate) or is refused (deny).
  whenNotReady: gate
  # The scheduler that places GPU pods: gpuclaim, default-scheduler (with our extender) or none.
  routeTo: gpuclaim
  # How long a node may be down or short of GPUs before its claims move.
  lostCapacityGrace: 5m
  # How long the oldest order of a class waits before a node is earmarked for it.
  starvationAfter: 15m
  # How often the controller plans everything again, in case it has missed a change.
  replanEvery: 10m
  # For how long after its month has ended a GPUUsage is kept.
  usageRetention: 400d
  # Move idle claims to make room for orders that wait.
  repack:
    enabled: true
  # Annotate the nodes that hold claims, so that autoscalers do not remove them.
  protectNodes: true
  kubevirt:
    namespace: ""
  # Sticky placement.
  persistentPodState:
    enabled: false
    # More owner kinds, as {group, kind}, beside StatefulSets.
    workloads: []
  # Where you pushed the images, as host/path. Empty: they are on the nodes already.
  imageRegistry: ""
  imagePullSecrets: []

monitoring:
  # One PrometheusRule with the alerts of all components. Each one's serviceMonitor must be on too.
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
  # The same dashboard as an object of the Grafana Operator, which Cozystack uses.
  grafanaDashboard:
    # true, false, or auto: only if the cluster has that kind.
    enabled: false
    # Where the Grafana object is. Empty: this release's namespace.
    namespace: ""
    # The labels of that Grafana object. Set `dashboards: null` if it lacks this one.
    instanceLabels: {dashboards: grafana}

# Each section also takes the values of its chart: see ../gpuclaim-<name>/values.yaml.
crds:
  enabled: true
webhook:
  enabled: true
controller:
  enabled: true
scheduler:
  enabled: true
agent:
  enabled: true
