{{- include "gpuslice.checkValues" . }}
{{- $values := .Values }}
{{- $hasProfiles := or $values.config.name $values.config.map }}
{{- $hasConfig := or $hasProfiles $values.replicas }}
{{- $overrides := dict
  "MIG_STRATEGY" $values.migStrategy
  "FAIL_ON_INIT_ERROR" $values.failOnInitError
  "DEVICE_LIST_STRATEGY" $values.deviceListStrategy
  "DEVICE_ID_STRATEGY" $values.deviceIDStrategy
  "NVIDIA_DRIVER_ROOT" $values.nvidiaDriverRoot
  "NVIDIA_DEV_ROOT" $values.nvidiaDevRoot
  "GDRCOPY_ENABLED" $values.gdrcopyEnabled
  "GDS_ENABLED" $values.gdsEnabled
  "MOFED_ENABLED" $values.mofedEnabled
  "PASS_DEVICE_SPECS" $values.compatWithCPUManager }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuslice.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    matchLabels:
      {{- include "gpuslice.selector" . | nindent 6 }}
  updateStrategy: {{ toJson $values.updateStrategy }}
  template:
    metadata:
      labels:
        # `gpuslice top` and `doctor` find the agents by gpuslice.io/agent.
        {{- merge (include "gpuslice.selector" . | fromYaml) (dict "gpuslice.io/agent" "true") $values.podLabels | toYaml | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "gpuslice.fullname" . | quote }}
      hostPID: {{ $values.hostPID }}
      {{- range $key := list "runtimeClassName" "priorityClassName" "imagePullSecrets" "affinity" "tolerations" }}
      {{- with get $values $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") $values.nodeSelector | toYaml | nindent 8 }}
      {{- with $values.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      containers:
        - name: agent
          image: {{ print $values.image.repository ":" ($values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          command:
            {{- if $values.simulator.enabled }}
            {{- list "gpuslice" "sim" "--gpus" $values.simulator.gpus "--dir=/simulator/machine" "--" | toYaml | nindent 12 }}
            {{- end }}
            - gpuslice
            - agent
          args:
            - --listen={{ $values.port }}
            - --idle-without-gpus
            {{- if ne $values.stateDir "/var/lib/gpuslice" }}
            - {{ print "--host-state-dir=" $values.stateDir | quote }}
            {{- end }}
            - --idle-after={{ $values.idleAfter }}
            {{- if not $values.monitoring.dcgmMetrics }}
            - --no-dcgm-metrics
            {{- end }}
            {{- if $hasProfiles }}
            - --config-file=/config
            - {{ print "--profile=" $values.config.default | quote }}
            - --fallback-strategies={{ join "," $values.config.fallbackStrategies }}
            {{- else if $hasConfig }}
            - --config-file=/config/default
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- if $values.simulator.enabled }}
            - {name: GPUSLICE_SIM_DIR, value: /simulator/machine}
            {{- end }}
            {{- range $name, $value := $overrides }}
            {{- if not (kindIs "invalid" $value) }}
            - {name: {{ $name }}, value: {{ quote $value }}}
            {{- end }}
            {{- end }}
            {{- with $values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # So that `gpuslice doctor` can tell why an agent exited.
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: http, containerPort: {{ $values.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $values.resources }}
          securityContext:
            {{- if $values.securityContext }}
            {{- toYaml $values.securityContext | nindent 12 }}
            {{- else if $values.compatWithCPUManager }}
            privileged: true
            {{- else }}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            {{- if or $values.timeSlice (include "gpuslice.usesVolumeMounts" .) }}
            # For setting the time slice. A runtime set up for volume mounts also honours
            # NVIDIA_VISIBLE_DEVICES only with this.
            capabilities: {drop: [ALL], add: [SYS_ADMIN]}
            {{- else }}
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
            {{- end }}
            {{- end }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/gpuslice}
            {{- if $hasConfig }}
            - {name: config, mountPath: /config, readOnly: true}
            {{- end }}
            {{- if $values.nvidiaDriverRoot }}
            - {name: driver-root, mountPath: /driver-root, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- if $values.simulator.enabled }}
            - {name: simulator, mountPath: /simulator}
            {{- end }}
      volumes:
        {{- range list "device-plugins" "pod-resources" }}
        - name: {{ . }}
          hostPath: {path: {{ print $values.kubeletDir "/" . | quote }}, type: Directory}
        {{- end }}
        - name: state
          hostPath: {path: {{ quote $values.stateDir }}, type: DirectoryOrCreate}
        {{- if $hasConfig }}
        # Optional, so that the agent can start on its last good config if this is deleted.
        - name: config
          configMap: {name: {{ $values.config.name | default (include "gpuslice.fullname" .) | quote }}, optional: true}
        {{- end }}
        {{- with $values.nvidiaDriverRoot }}
        - name: driver-root
          hostPath: {path: {{ quote . }}, type: Directory}
        {{- end }}
        {{- if and $values.simulator.enabled $values.simulator.hostDir }}
        - name: simulator
          hostPath: {path: {{ quote $values.simulator.hostDir }}, type: DirectoryOrCreate}
        {{- else if $values.simulator.enabled }}
        - {name: simulator, emptyDir: {}}
        {{- end }}
