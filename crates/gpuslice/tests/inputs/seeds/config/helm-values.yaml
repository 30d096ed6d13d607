devicePlugin:
  config:
    default: any
    data:
      any: |-
        version: v1
        sharing: {timeSlicing: {resources: [{name: gpu, replicas: 4}]}}
      quoted: "version: v1\nflags: {migStrategy: single}"
