apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
  # values.yaml keeps our services on these two, off the simulated nodes.
  - role: worker
    labels: {e2e.gpu.cozystack.io/real: "true"}
  - role: worker
    labels: {e2e.gpu.cozystack.io/real: "true"}
kubeadmConfigPatches:
  # Simulated nodes send no heartbeats, so the node lifecycle controller would mark them as down.
  - |
    kind: ClusterConfiguration
    controllerManager:
      extraArgs:
        controllers: "*,bootstrapsigner,tokencleaner,-node-lifecycle-controller"
        kube-api-qps: "500"
        kube-api-burst: "1000"
