# From this directory:  paceline run -f job.yaml
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: accelerate
spec:
  framework: pytorch
  roles:
    worker:
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      command: [accelerate, launch, --config_file, config.yaml, train.py, --steps, "1000"]
  runPolicy:
    backoffLimit: 3  # how many failures are retried
