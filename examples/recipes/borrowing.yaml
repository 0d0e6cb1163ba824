# A job that runs on a free GPU, or else on a lent one. It starts again if the owner takes that back.
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
spec:
  backoffLimit: 0
  podFailurePolicy:
    rules:
      # Giving a GPU back does not count as a failure.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels: {app: sweep}
      annotations:
        gpu.cozystack.io/borrow: "true"
        gpu.cozystack.io/claims: '[{"claimTemplate": {"className": "l40s", "count": 1}}]'
    spec:
      restartPolicy: Never
      containers:
        - name: main
          # Put your own image here, and save your work on SIGTERM.
          image: ubuntu:24.04
          command: [sleep, "3600"]
