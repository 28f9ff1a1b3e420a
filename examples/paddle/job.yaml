# From this directory:  paceline run -f job.yaml
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: paddle
spec:
  framework: paddle
  roles:
    worker:
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      command: [python, train.py, out, "300"]
  runPolicy:
    backoffLimit: 3  # how many failures are retried
