# A chat service on 4 slots. vLLM sees their memory as the whole GPU's, and sizes its cache to it.
# For the priority, list the namespace in gpuslice.latencyNamespaces.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
      annotations:
        gpuslice.io/priority: latency
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.11.0
          args: [--model=Qwen/Qwen2.5-1.5B-Instruct, --gpu-memory-utilization=0.85]
          ports: [{containerPort: 8000}]
          resources:
            limits: {nvidia.com/gpu: 4}
