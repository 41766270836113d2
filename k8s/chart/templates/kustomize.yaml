{{- /* The machines of the kustomize manifests: one workload, whose pods share a Secret. */}}
{{- with .Values.internal.kustomize }}
{{- $isPerNode := eq . "DaemonSet" }}
{{- $daemon := dict "root" $ "app" "qm" "port" 7801 "resources" $.Values.machineDefaults.resources "secret" "machines"
  "env" (dict "WAYPOST_DIRECTORY" (include "waypost.directories" $)) }}
{{- if $isPerNode }}
{{- /* Cluster DNS names a DaemonSet's pod after its address. */}}
{{- $_ := set $daemon "command" (list "sh" "-c" "exec waypost-queuemanager --advertise \"`echo $POD_IP | tr :. --`.qm.waypost.svc\"") }}
{{- $_ := set $daemon "fields" (dict "NAME" "spec.nodeName" "POD_IP" "status.podIP") }}
{{- $_ := set $daemon "volumes" (dict "data" (dict "persistentVolumeClaim" (dict "claimName" "node-data"))) }}
{{- else }}
{{- $_ := set $daemon "command" (list "waypost-queuemanager") }}
{{- $_ := set $daemon "fields" (dict "NAME" "metadata.name") }}
{{- $_ := set $daemon.env "WAYPOST_ADVERTISE" "$(NAME).qm.waypost.svc" }}
{{- include "waypost.headlessService" (dict "root" $ "app" "qm" "ports" (dict "grpc" 7801 "http" 9801)) }}
---
{{ include "waypost.budget" (dict "name" "qm" "labels" (dict "app" "qm")) }}
---
{{- end }}
apiVersion: apps/v1
kind: {{ . }}
metadata:
  name: qm
spec:
  {{- if not $isPerNode }}
  serviceName: qm
  replicas: 3
  podManagementPolicy: Parallel
  {{- end }}
  selector:
    matchLabels: {app: qm}
  template:
    metadata:
      labels: {app: qm}
    spec:
      {{- include "waypost.pod" (dict "root" $ "spread" ($isPerNode | ternary dict (dict "app" "qm"))) | nindent 6 }}
      {{- include "waypost.daemon" $daemon | nindent 6 }}
  {{- if not $isPerNode }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        {{- include "waypost.claim" $.Values.machineDefaults.volume | nindent 8 }}
  {{- end }}
{{- end }}
