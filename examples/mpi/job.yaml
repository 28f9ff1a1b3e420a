# From this folder, with mpi4py, NumPy and any MPI installed:  paceline run -f job.yaml
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: mpi
spec:
  framework: mpi
  roles:
    launcher:
      # With -m mpi4py, a rank's exception ends all ranks. Without it, the others would wait forever.
      command: [mpirun, --bind-to, none, python, -m, mpi4py, train.py, out, "300"]
    worker:
      replicas: 2
      processes: 2
  runPolicy:
    backoffLimit: 3  # how many failures are retried
