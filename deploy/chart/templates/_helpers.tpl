{{- define "gpuslice.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "gpuslice.fullname" -}}
{{- $name := include "gpuslice.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "gpuslice.selector" -}}
app.kubernetes.io/name: {{ include "gpuslice.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuslice.metadata" -}}
name: {{ include "gpuslice.fullname" . | quote }}
labels:
  {{- include "gpuslice.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The profiles that the chart itself holds, as YAML text by name. */}}
{{- define "gpuslice.profiles" -}}
{{- $profiles := dict }}
{{- range $name, $profile := .Values.config.map }}
  {{- $_ := set $profiles $name (kindIs "string" $profile | ternary $profile (toYaml $profile)) }}
{{- end }}
{{- with .Values.replicas }}
  {{- $slicing := pick $.Values "renameByDefault" "failRequestsGreaterThanOne" }}
  {{- $_ := set $slicing "resources" (list (dict "name" "nvidia.com/gpu" "replicas" (int .))) }}
  {{- $profile := dict "version" "v1" "sharing" (dict "timeSlicing" $slicing) }}
  {{- $own := dict }}
  {{- if eq (toString $.Values.memory) "limited" }}
    {{- $own = dict "memory" "limited" "multiSlot" "same-gpu" "onViolation" ($.Values.evict | default false | ternary "evict" "report") }}
  {{- else if eq (toString $.Values.memory) "reported" }}
    {{- $own = dict "memory" "reported" }}
  {{- end }}
  {{- if eq (toString $.Values.time) "fair" }}
    {{- $own = merge $own (dict "time" "fair" "multiSlot" "same-gpu") }}
  {{- else if eq (toString $.Values.time) "measured" }}
    {{- $_ := set $own "time" "measured" }}
  {{- end }}
  {{- with $.Values.timeSlice }}
    {{- $_ := set $own "timeSlice" . }}
  {{- end }}
  {{- with $own }}
    {{- $_ := set $profile "gpuslice" . }}
  {{- end }}
  {{- $_ := set $profiles "default" (toYaml $profile) }}
{{- end }}
{{- toYaml $profiles }}
{{- end }}

{{/* Not empty if the values or any profile ask for volume mounts. */}}
{{- define "gpuslice.usesVolumeMounts" -}}
{{- $profiles := .Values.config.map }}
{{- with .Values.config.name }}
  {{- $profiles = (lookup "v1" "ConfigMap" $.Release.Namespace .).data }}
{{- end }}
{{- regexFind "(?i)volume[-_]?mounts" (.Values.deviceListStrategy | default (toJson $profiles)) }}
{{- end }}

{{- define "gpuslice.checkValues" -}}
{{- $config := .Values.config }}
{{- if gt (len (compact (list .Values.replicas $config.name $config.map))) 1 }}
  {{- fail "set only one of replicas, config.name and config.map" }}
{{- end }}
{{- if and (or .Values.renameByDefault .Values.failRequestsGreaterThanOne) (not .Values.replicas) }}
  {{- fail "renameByDefault and failRequestsGreaterThanOne go with replicas; otherwise set them in the config" }}
{{- end }}
{{- if and (ne (.Values.memory | default "shared") "shared") (not .Values.replicas) }}
  {{- fail "memory goes with replicas; otherwise set gpuslice.memory in the config" }}
{{- end }}
{{- if and (ne (.Values.time | default "driver") "driver") (not .Values.replicas) }}
  {{- fail "time goes with replicas; otherwise set gpuslice.time in the config" }}
{{- end }}
{{- if and $config.default (not $config.name) (not (hasKey $config.map $config.default)) }}
  {{- fail (printf "config.default is %q, which is not a key of config.map" $config.default) }}
{{- end }}
{{- $fallbacks := $config.fallbackStrategies }}
{{- $named := and (has "named" $fallbacks) (hasKey $config.map "default") }}
{{- $single := and (has "single" $fallbacks) (eq (len $config.map) 1) }}
{{- if and $config.map (not (or $config.default $named $single (has "empty" $fallbacks))) }}
  {{- fail "a node without a profile label would offer no GPU: set config.default, or call a profile default" }}
{{- end }}
{{- end }}
