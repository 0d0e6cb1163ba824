# A GPU for as long as the Job's pod runs. The controller creates the claim, and deletes it afterwards.
apiVersion: batch/v1
kind: Job
metadata:
  name: evaluate
spec:
  template:
    metadata:
      annotations:
        gpu.cozystack.io/claims: '[{"claimTemplate": {"className": "l40s", "count": 1}}]'
    spec:
      restartPolicy: Never
      containers:
        # No container asks for GPUs, so the first gets them all.
        - name: main
          image: ubuntu:24.04
          command: [sleep, "60"]
