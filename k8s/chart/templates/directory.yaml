{{- $existing := .Values.etcd.existing }}
{{- $isChart := empty .Values.internal.kustomize }}
{{- $bundled := include "waypost.podNames" (dict "root" . "app" "etcd" "count" 3) }}
{{- $daemon := dict "root" . "app" "directory" "command" (list "waypost-directory") "port" 7802
  "resources" .Values.directory.resources "fields" (dict "NAME" "metadata.name")
  "secret" ($isChart | ternary "directory-tls" "directories") }}
{{- $env := dict
  "WAYPOST_ADVERTISE" (printf "$(NAME).directory.%s.svc" .Release.Namespace)
  "WAYPOST_ETCD" (join "," $existing.endpoints | default $bundled) }}
{{- with empty $existing.endpoints | ternary ($isChart | ternary "etcd-client-tls" "etcd-client") $existing.secret }}
{{- $stem := $isChart | ternary "/run/etcd/tls" "/run/etcd/directory" }}
{{- $env = merge $env (dict "WAYPOST_ETCD_CA" "/run/etcd/ca.crt" "WAYPOST_ETCD_CERT" (print $stem ".crt") "WAYPOST_ETCD_KEY" (print $stem ".key")) }}
{{- $_ := set $daemon "mounts" (dict "etcd" "/run/etcd") }}
{{- $_ := set $daemon "volumes" (dict "etcd" (dict "secret" (dict "secretName" . "defaultMode" 0440))) }}
{{- end }}
{{- $_ := set $daemon "env" (mergeOverwrite $env .Values.directory.env) }}
{{- include "waypost.headlessService" (dict "root" . "app" "directory" "ports" (dict "grpc" 7802 "http" 9802)) }}
---
{{ include "waypost.budget" (dict "name" "directory" "labels" (dict "app" "directory")) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: directory
spec:
  serviceName: directory
  replicas: {{ .Values.directory.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: directory}
  template:
    metadata:
      labels: {app: directory}
    spec:
      {{- include "waypost.pod" (dict "root" . "spread" (dict "app" "directory") "callsKubernetes" (include "waypost.takesTokens" .)) | nindent 6 }}
      {{- include "waypost.daemon" $daemon | nindent 6 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        {{- include "waypost.claim" .Values.directory.volume | nindent 8 }}
{{- if include "waypost.takesTokens" . }}
---
# It needs no role: every service account may read the keys that sign tokens.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: waypost
{{- end }}
