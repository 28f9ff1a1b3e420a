# From this directory:  paceline run -f dynamic.yaml
# While it runs:        paceline scale dynamic --replicas 3
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: dynamic
spec:
  framework: tensorflow
  tensorflow: {dynamicWorkers: true}
  successPolicy: AllWorkers
  roles:
    worker:
      maxReplicas: 4
      command: [python, dynamic.py, "1000"]
    ps:
      command: [python, dynamic.py]
  runPolicy:
    backoffLimit: 3  # how many failures are retried
