# A notebook server that keeps its GPU through a break, and gives it back after 8 hours with no pod.
apiVersion: gpu.cozystack.io/v1alpha1
kind: GPUClaim
metadata:
  name: notebook
spec:
  className: l40s
  count: 1
  releaseAfterIdle: 8h
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: notebook
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: notebook
spec:
  # A claim serves one pod at a time, so the old pod must end before the new one starts.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: notebook}
  template:
    metadata:
      labels: {app: notebook}
      annotations:
        gpu.cozystack.io/claims: notebook
    spec:
      securityContext: {fsGroup: 100}
      containers:
        - name: jupyter
          image: quay.io/jupyter/pytorch-notebook:cuda12-latest
          volumeMounts:
            - {name: work, mountPath: /home/jovyan/work}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: notebook}
