# One slot of each of two GPUs.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-gpus
spec:
  spec:
    devices:
      requests:
        - {name: first, exactly: {deviceClassName: gpu.gpuslice.io}}
        - {name: second, exactly: {deviceClassName: gpu.gpuslice.io}}
      constraints:
        - distinctAttribute: gpu.gpuslice.io/uuid
---
apiVersion: v1
kind: Pod
metadata:
  name: two-gpus
spec:
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: two-gpus}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, nvidia-smi && sleep infinity]
      resources:
        claims: [{name: gpus}]
