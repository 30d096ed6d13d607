# Give the config in one of three ways: `replicas`, `config.name` or `config.map`.
# With none of them, GPUs are offered unshared.

# Slots on each GPU.
replicas: null
# With `replicas`: offer the slots as nvidia.com/gpu.shared.
renameByDefault: false
# With `replicas`: refuse a container that asks for more than one slot.
failRequestsGreaterThanOne: false
# With `replicas`: shared, reported or limited, as `gpuslice.memory` in a config.
memory: shared
# With `replicas`: driver, measured or fair, as `gpuslice.time` in a config.
time: driver
# Grants SYS_ADMIN, which `gpuslice.timeSlice` needs. With `replicas`, also sets that: default, short,
# medium or long.
timeSlice: null
# Grants the right to evict pods, which `gpuslice.onViolation: evict` needs. With `replicas` and
# `memory: limited`, also turns that on.
evict: false

config:
  # An existing ConfigMap in the release's namespace, with a profile under each key.
  name: ""
  # Profiles by name, from which the chart makes a ConfigMap.
  map: {}
  # The profile for nodes without the label nvidia.com/device-plugin.config.
  default: ""
  # Tried in order when no profile is named: named (the key `default`), single, empty.
  fallbackStrategies: [named, single]

# As in NVIDIA's chart. Each one that is set overrides the config.
migStrategy: null
failOnInitError: null
deviceListStrategy: null
deviceIDStrategy: null
nvidiaDriverRoot: null
nvidiaDevRoot: null
gdrcopyEnabled: null
gdsEnabled: null
mofedEnabled: null
# Passes the /dev nodes to pods, and runs the agent privileged.
compatWithCPUManager: null

# Refuses, when it is created, a pod that failRequestsGreaterThanOne would fail on the node.
# Covers the whole cluster, and needs Kubernetes 1.30.
admissionPolicy:
  enabled: false
  # The shared resources. Needed unless `replicas` and `failRequestsGreaterThanOne` are set.
  resources: []

# Lets the agent see other pods' GPU processes. Without it, use is not shown by container.
hostPID: true
# A container that runs no GPU work for this long gets an Event, and raises an alert. "0" for never.
idleAfter: 1h

monitoring:
  # Turn off beside a real dcgm-exporter, or sums over DCGM_FI_DEV_* double.
  dcgmMetrics: true
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # For both, so that your Prometheus selects them: often {release: kube-prometheus-stack}.
  labels: {}
  interval: 15s
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false

# Offers simulated GPUs in place of real ones, for a trial on a cluster such as kind.
simulator:
  enabled: false
  gpus: 2xT4
  # A folder on the node for the machine, so that pods can mount it and it outlives the agent's pod.
  hostDir: ""

image:
  repository: gpuslice
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Usually `nvidia`, unless that runtime is the node's default.
runtimeClassName: null
priorityClassName: system-node-critical
nodeSelector: {}
affinity: {}
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
updateStrategy:
  type: RollingUpdate
podAnnotations: {}
podLabels: {}
podSecurityContext: {}
# Replaces the chart's own, which drops every capability that the settings above allow.
securityContext: {}
resources:
  requests: {cpu: 10m, memory: 32Mi}
# More variables for the agent, such as DP_DISABLE_HEALTHCHECKS.
env: []

# Folders on the node. Pods load the shim from stateDir, so it must not be mounted noexec.
kubeletDir: /var/lib/kubelet
stateDir: /var/lib/gpuslice
port: 9400

nameOverride: ""
fullnameOverride: ""
