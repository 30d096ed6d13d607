# 6 GiB of any GPU, with one slot's share of its time.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: six-gib
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.gpuslice.io
            capacity:
              requests: {memory: 6Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: six-gib
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: six-gib}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, nvidia-smi && sleep infinity]
      resources:
        claims: [{name: gpu}]
