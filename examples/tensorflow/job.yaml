# From this directory:  paceline run -f job.yaml
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: mirrored
spec:
  framework: tensorflow
  roles:
    chief:
      command: [python, train.py, out/mirrored, "300"]
    worker:
      maxReplicas: 3
      command: [python, train.py, out/mirrored, "300"]
    evaluator:
      command: [python, train.py, out/mirrored, "300"]
  runPolicy:
    backoffLimit: 3  # how many failures are retried
