# From this directory:  paceline run -f servers.yaml
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: servers
spec:
  framework: tensorflow
  roles:
    chief:
      command: [python, servers.py, out/servers, "300"]
    worker:
      replicas: 2
      command: [python, servers.py]
    ps:
      command: [python, servers.py]
  runPolicy:
    backoffLimit: 3  # how many failures are retried
