kind: ConfigMap
data:
  config.yaml: |
    version: v1
    mig-configs:
      off:
      - {devices: all, mig-enabled: false}
      custom:
      - devices: [0, 1]
        mig-enabled: true
        mig-devices: {1g.10gb: 2, 2g.20gb: 1, 1c.3g.40gb: 3}
