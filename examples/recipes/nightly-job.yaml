# A job that gets two GPUs each night, and gives them back when it ends.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly
spec:
  schedule: "0 2 * * *"
  # Start no second run while one still waits or runs.
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        metadata:
          labels: {app: nightly}
          annotations:
            gpu.cozystack.io/claims: '[{"claimTemplate": {"className": "l40s", "count": 2}}]'
        spec:
          restartPolicy: Never
          containers:
            - name: main
              image: ubuntu:24.04
              command: [sleep, "60"]
