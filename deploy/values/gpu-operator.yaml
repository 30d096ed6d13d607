# For running beside the GPU Operator, with its own device plugin turned off. See docs/gpu-operator.md.
gpuOperator: true
runtimeClassName: nvidia
# The Operator's MIG manager takes pods with this selector off a node while it partitions.
nodeSelector:
  nvidia.com/gpu.deploy.client: "true"
# What the Operator gives its own plugin.
migStrategy: single
deviceListStrategy: cdi-annotations,cdi-cri
deviceIDStrategy: uuid
cdi:
  nvidiaCtk: /usr/local/nvidia/toolkit/nvidia-ctk.real
env:
  - {name: NVIDIA_CDI_HOOK_PATH, value: /usr/local/nvidia/toolkit/nvidia-cdi-hook}
config:
  # The ConfigMap that the Operator's devicePlugin.config names, if there is one.
  name: ""
  default: ""
  fallbackStrategies: [empty]
monitoring:
  # The Operator runs dcgm-exporter.
  dcgmMetrics: false
