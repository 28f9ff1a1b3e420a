# From this directory:  paceline run -f job.yaml
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: deepspeed
spec:
  framework: pytorch
  roles:
    worker:
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      command: [deepspeed, --num_gpus, "1", train.py, --deepspeed_config, config.json, --steps, "1000"]
  runPolicy:
    backoffLimit: 3  # how many failures are retried
