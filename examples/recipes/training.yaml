# Four workers with 8 GPUs each. None gets GPUs until all can have them.
apiVersion: v1
kind: Service
metadata:
  name: training
spec:
  clusterIP: None
  selector: {app: training}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    metadata:
      labels: {app: training}
      annotations:
        gpu.cozystack.io/gang-size: "4"
        gpu.cozystack.io/claims: '[{"claimTemplate": {"className": "l40s", "count": 8}}]'
    spec:
      subdomain: training
      restartPolicy: Never
      containers:
        - name: worker
          # Put your own image and script here.
          image: pytorch/pytorch:latest
          command: [torchrun, --nnodes=4, --nproc-per-node=8, --rdzv-backend=c10d, --rdzv-endpoint=training-0.training, train.py]
