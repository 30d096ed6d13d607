# 2 slots and 20 GiB of an H100, yielding to others.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: part-of-an-h100
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.gpuslice.io
            selectors:
              - cel:
                  expression: device.attributes["gpu.gpuslice.io"].productName.contains("H100")
            capacity:
              requests: {slots: "2", memory: 20Gi}
      config:
        - opaque:
            driver: gpu.gpuslice.io
            parameters: {priority: batch}
---
apiVersion: v1
kind: Pod
metadata:
  name: part-of-an-h100
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: part-of-an-h100}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, nvidia-smi && sleep infinity]
      resources:
        claims: [{name: gpu}]
