# From this directory:  paceline run -f job.yaml
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: lossless
spec:
  framework: pytorch
  roles:
    worker:
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      command: [python, train.py, out, "150"]
