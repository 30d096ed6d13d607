version: v1
flags:
  plugin: {deviceListStrategy: [envvar, cdi-cri], deviceIDStrategy: index}
sharing:
  timeSlicing:
    failRequestsGreaterThanOne: true
    resources:
    - name: nvidia.com/gpu
      rename: a-name-that-is-nearly-as-long-as-kubernetes-allows
      devices: [0, 1]
      replicas: 4
gpuslice: {memory: limited, time: fair, onViolation: evict, optOutNamespaces: [research]}
