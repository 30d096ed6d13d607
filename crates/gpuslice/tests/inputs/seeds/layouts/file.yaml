version: v1
mig-configs:
  off:
  - {devices: all, mig-enabled: false}
  custom:
  - devices: [0, 1]
    mig-enabled: true
    mig-devices: {1g.10gb: 2, 2g.20gb: 1, 1c.3g.40gb: 3}
  - device-filter: ["0x20B710DE", "0x233010DE:0x16C110DE"]
    devices: all
    mig-enabled: true
    mig-devices:
      "1g.6gb+me": 1
