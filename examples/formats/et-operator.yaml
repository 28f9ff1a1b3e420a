# From ../horovod:  paceline run -f ../formats/et-operator.yaml
apiVersion: kai.alibabacloud.com/v1alpha1
kind: TrainingJob
metadata:
  name: horovod
spec:
  etReplicaSpecs:
    launcher:
      template:
        spec:
          containers:
            - name: launcher
              command:
                - sh
                - -c
                - >-
                  horovodrun -np 2 --min-np 1 --max-np 4 --cycle-time-ms 4
                  --host-discovery-script /etc/edl/discover_hosts.sh python train.py out 1000
    worker:
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: worker
