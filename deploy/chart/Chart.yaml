apiVersion: v2
name: gpuslice
description: Share NVIDIA GPUs among Kubernetes pods
type: application
version: 0.1.0
appVersion: 0.1.0
# Older kubelets send a gRPC authority that the agent's HTTP/2 library refuses.
kubeVersion: ">=1.26.0-0"
keywords: [gpu, nvidia, time-slicing, device-plugin]
