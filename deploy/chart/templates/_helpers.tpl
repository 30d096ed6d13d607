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
  {{- $_ := set $profiles "default" (toYaml (dict "version" "v1" "sharing" (dict "timeSlicing" $slicing))) }}
{{- end }}
{{- toYaml $profiles }}
{{- end }}

{{/* The resources that those profiles limit to one slot a container, as a JSON list. */}}
{{- define "gpuslice.limitedResources" -}}
{{- $names := list }}
{{- range include "gpuslice.profiles" . | fromYaml }}
  {{- $slicing := (get (fromYaml .) "sharing" | default dict).timeSlicing | default dict }}
  {{- range $slicing.resources }}
    {{- if and $slicing.failRequestsGreaterThanOne (gt (int .replicas) 1) }}
      {{- $name := .rename | default (print .name (empty $slicing.renameByDefault | ternary "" ".shared")) }}
      {{- $names = append $names (print "nvidia.com/" (trimPrefix "nvidia.com/" $name)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $names | uniq | toJson }}
{{- end }}

{{- define "gpuslice.checkValues" -}}
{{- $config := .Values.config }}
{{- if gt (len (compact (list .Values.replicas $config.name $config.map))) 1 }}
  {{- fail "set only one of replicas, config.name and config.map" }}
{{- end }}
{{- if and (or .Values.renameByDefault .Values.failRequestsGreaterThanOne) (not .Values.replicas) }}
  {{- fail "renameByDefault and failRequestsGreaterThanOne go with replicas; otherwise set them in the config" }}
{{- end }}
{{- if and $config.default (not $config.name) (not (hasKey $config.map $config.default)) }}
  {{- fail (printf "config.default is %q, which is not a key of config.map" $config.default) }}
{{- end }}
{{- end }}
