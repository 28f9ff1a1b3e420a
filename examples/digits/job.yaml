# From this directory:  paceline run -f job.yaml
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: digits
spec:
  framework: pytorch
  roles:
    worker:
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      command: [python, train.py, out, "3000"]
  runPolicy:
    backoffLimit: 3  # how many failures are retried
