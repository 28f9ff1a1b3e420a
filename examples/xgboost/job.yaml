# From this directory:  paceline run -f job.yaml
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: xgboost
spec:
  framework: xgboost
  roles:
    master:
      command: [python, train.py, out, "100"]
    worker:
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      command: [python, train.py, out, "100"]
  runPolicy:
    backoffLimit: 3  # how many failures are retried
