# A job on 2 slots that yields to its neighbours.
apiVersion: batch/v1
kind: Job
metadata:
  name: matrices
spec:
  template:
    metadata:
      annotations:
        gpuslice.io/priority: batch
    spec:
      restartPolicy: OnFailure
      containers:
        - name: train
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          command: [python, -c]
          args:
            - |
              import torch
              matrix = torch.rand(4096, 4096, device="cuda")
              print(sum((matrix @ matrix).mean().item() for _ in range(10_000)))
          resources:
            limits: {nvidia.com/gpu: 2}
