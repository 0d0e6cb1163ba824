# JSON Schema for the values that need more than the type of their default, in whichever chart has
# them. `cargo xtask generate` writes each chart's values.schema.json from this and its values.yaml.
global.rawResourceNames: {enum: [booked, forbidden, allowed]}
global.whenNotReady: {enum: [gate, deny]}
global.routeTo: {enum: [gpuclaim, default-scheduler, none]}
global.resourceNamePrefixes:
  type: array
  items: {type: string, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[-_.A-Za-z0-9]*$'}
global.resourceNames: &resourceNames
  type: array
  items: {type: string, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[-_.A-Za-z0-9]+$'}
global.ignoredResourceNames: *resourceNames
global.draDrivers:
  type: array
  items: {type: string, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
global.kubevirt.namespace:
  type: string
  pattern: '^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$'
global.exemptNamespaces:
  type: array
  items: {type: string, pattern: '^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$'}
global.lostCapacityGrace: &duration
  type: string
  pattern: '^([0-9]{1,6}(ms|s|m|h|d)){1,5}$'
global.starvationAfter: *duration
global.replanEvery: *duration
global.usageRetention: *duration
global.persistentPodState.workloads:
  description: A list of {group, kind}, or Kruise's whitelist JSON.
  type: [array, object, string]
  items: {type: object}
global.imageRegistry: {type: string, pattern: '^([^/\s]+(/[^/\s]+)*)?$'}
global.imagePullSecrets: &named
  type: array
  items: {type: object, required: [name]}

image.digest: {type: string, pattern: '^(sha256:[0-9a-f]{64})?$'}
image.pullPolicy: {enum: [Always, IfNotPresent, Never]}
logFormat: {enum: [json, text]}
env: *named
replicas: {type: integer, minimum: 0}
resources:
  type: object
  additionalProperties: false
  properties: {requests: {type: object}, limits: {type: object}}
nodeSelector: &strings
  type: object
  additionalProperties: {type: string}
podLabels: *strings
podAnnotations: *strings
tolerations: &objects
  type: array
  items: {type: object}
serviceMonitor.interval: *duration
serviceMonitor.labels: *strings
alerts.labels: *strings
monitoring.alerts.labels: *strings
monitoring.dashboard.labels: *strings
monitoring.grafanaDashboard.enabled: {enum: [true, false, auto]}
monitoring.grafanaDashboard.instanceLabels: *strings
flowSchema.shares: {type: integer, minimum: 1}
networkPolicy.metricsFrom: *objects
networkPolicy.admissionFrom: *objects

tls.mode: {enum: [selfManaged, certManager, secret]}
tls.lifetime: *duration
tls.overlap: *duration
timeoutSeconds: {type: integer, minimum: 1, maximum: 30}

interval: *duration
kubeletRoot: {type: string, pattern: '^/'}
seLinuxOptions:
  type: object
  additionalProperties: false
  properties: {user: {type: string}, role: {type: string}, type: {type: string}, level: {type: string}}
