# A notebook on one slot, with less memory than the slot gives. While it idles, others get its time.
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  annotations:
    gpuslice.io/memory: 4Gi
spec:
  containers:
    - name: jupyter
      image: tensorflow/tensorflow:2.19.0-gpu-jupyter
      ports: [{containerPort: 8888}]
      resources:
        limits: {nvidia.com/gpu: 1}
