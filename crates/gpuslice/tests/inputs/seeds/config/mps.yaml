version: v1
flags: {mpsRoot: /run/nvidia/mps}
sharing:
  mps:
    renameByDefault: true
    resources: [{name: nvidia.com/gpu, replicas: 4}]
gpuslice: {deviceMemory: 16Gi, memory: limited}
