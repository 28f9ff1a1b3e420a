# From this folder, with mpi4py, NumPy and any MPI installed:  paceline run -f job.yaml
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: mpi
spec:
  framework: mpi
  roles:
    launcher:
      command: [mpirun, --bind-to, none, python, train.py, out, "300"]
    worker:
      replicas: 2
      processes: 2
