version: v1
flags: {migStrategy: mixed}
resources:
  gpus: [{pattern: "*T4*", name: t4}]
  mig: [{pattern: "1g.*", name: small}]
sharing:
  timeSlicing:
    renameByDefault: true
    resources:
    - &rule {name: nvidia.com/gpu, replicas: 2, devices: all}
    - {name: nvidia.com/mig-1g.10gb, replicas: 3, devices: ["0:1"]}
