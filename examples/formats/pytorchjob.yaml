# From ../digits:  paceline run -f ../formats/pytorchjob.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: digits
spec:
  nprocPerNode: "1"
  pytorchReplicaSpecs:
    Master: &replica
      template:
        spec:
          containers:
            - name: pytorch
              command: [torchrun, train.py, out, "200"]
    Worker: *replica
