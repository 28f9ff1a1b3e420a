# From ../paddle, with Paddle 2:  paceline run -f ../formats/edl.yaml
apiVersion: paddlepaddle.org/v1
kind: TrainingJob
metadata:
  name: fit-a-line
spec:
  fault_tolerant: true
  pserver:
    min-instance: 1
  trainer:
    entrypoint: python train_ps.py out 10
    min-instance: 1
    max-instance: 2
