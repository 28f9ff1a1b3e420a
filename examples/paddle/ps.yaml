# From this directory:  paceline run -f ps.yaml
# It needs Paddle 2: the wheels of Paddle 3 have no parameter server.
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: paddle-ps
spec:
  framework: paddle
  roles:
    ps:
      command: [python, train_ps.py, out, "30"]
    worker:
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      command: [python, train_ps.py, out, "30"]
  runPolicy:
    backoffLimit: 3  # how many failures are retried
