# Each recreated pod returns to its zone, and to its node if it can.
# Needs global.persistentPodState.enabled=true.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
  annotations:
    kruise.io/auto-generate-persistent-pod-state: "true"
    kruise.io/required-persistent-topology: topology.kubernetes.io/zone
    kruise.io/preferred-persistent-topology: kubernetes.io/hostname
spec:
  serviceName: db
  replicas: 2
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      containers:
        - name: main
          image: registry.k8s.io/pause:3.10
