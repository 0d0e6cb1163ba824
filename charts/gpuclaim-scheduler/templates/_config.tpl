{{- define "gpuclaim-scheduler.config" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection: {qps: 200, burst: 400}
leaderElection:
  leaderElect: true
  resourceNamespace: {{ .Release.Namespace | quote }}
  resourceName: gpuclaim-scheduler
# A standby watches nothing.
delayCacheUntilActive: true
profiles:
  - schedulerName: gpuclaim
    # Nodes are sampled before the extender is asked, and a sample may have only held GPUs.
    percentageOfNodesToScore: 100
    plugins:
      score:
        # They would spread pods over all nodes. The extender's score keeps whole nodes free instead.
        disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}]
    pluginConfig:
      - {name: DefaultPreemption, args: {minCandidateNodesPercentage: 100}}
      {{- with .Values.pluginConfig }}{{ toYaml . | nindent 6 }}{{ end }}
extenders:
  - urlPrefix: https://gpuclaim-extender.{{ .Release.Namespace }}.svc
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    weight: 1
    nodeCacheCapable: true
    httpTimeout: 30s
    enableHTTPS: true
    tlsConfig:
      serverName: gpuclaim-extender
      caFile: /etc/gpuclaim/tls/ca.crt
      certFile: /etc/gpuclaim/tls/client.crt
      keyFile: /etc/gpuclaim/tls/client.key
{{- end }}
