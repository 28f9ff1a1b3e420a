# From this directory:  paceline run -f job.yaml
# While it runs:        paceline scale horovod --replicas 3
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: horovod
spec:
  framework: horovod
  roles:
    launcher:
      command:
        - horovodrun
        - --num-proc=2
        - --min-np=1
        - --max-np=4
        - --cycle-time-ms=4
        - --host-discovery-script=/etc/edl/discover_hosts.sh
        - python
        - train.py
        - out
        - "1000"
    worker:
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
  runPolicy:
    backoffLimit: 3  # how many failures are retried
