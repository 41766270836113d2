{{- if not .Values.internal.kustomize }}
{{- $namespace := .Release.Namespace }}
{{- include "waypost.headlessService" (dict "root" . "app" "qm" "ports" (dict "grpc" 7801 "http" 9801)) }}
---
{{ include "waypost.budget" (dict "name" "qm" "labels" (dict "app" "qm" "waypost/store" "volume")) }}
{{- range $name, $machine := include "waypost.machines" . | fromYaml }}
{{- $inPostgres := $machine.postgres.secret }}
{{- $own := dict "app" "qm" "waypost/machine" $name }}
{{- $labels := merge (dict "waypost/store" (empty $inPostgres | ternary "volume" "postgres")) $own }}
{{- $claim := $machine.claim | default (print "data-" $name) }}
{{- $queues := dict "version" 1 "queues" $machine.queues | toYaml }}
{{- $env := dict
  "WAYPOST_ADVERTISE" (printf "%s.%s.svc" $name $namespace)
  "WAYPOST_ALSO_KNOWN_AS" (printf "%s.qm.%s.svc" $name $namespace)
  "WAYPOST_DIRECTORY" (include "waypost.directories" $)
  "WAYPOST_QUEUES" "/run/queues/queues.yaml" }}
{{- $mounts := dict "queues" "/run/queues" }}
{{- $volumes := dict "queues" (dict "configMap" (dict "name" (print $name "-queues"))) }}
{{- $secretEnv := dict }}
{{- if $inPostgres }}
{{- $_ := set $volumes "data" (dict "emptyDir" dict) }}
{{- $_ := set $secretEnv "WAYPOST_POSTGRES" (dict "name" $inPostgres "key" $machine.postgres.key) }}
{{- else }}
{{- $_ := set $volumes "data" (dict "persistentVolumeClaim" (dict "claimName" $claim)) }}
{{- end }}
{{- with $machine.restoreFrom }}
{{- $isMove := eq . "volume" }}
{{- if and $isMove (not $inPostgres) }}{{ fail "restoreFrom: volume moves a machine to PostgreSQL, so it needs postgres.secret" }}{{ end }}
{{- $_ := set $env "WAYPOST_RESTORE_FROM" (print "/run/restore/" ($isMove | ternary "data/queues.db" .)) }}
{{- $_ := set $mounts "restore" "/run/restore" }}
{{- $_ := set $volumes "restore" (dict "persistentVolumeClaim" (dict "claimName" ($isMove | ternary $claim (print "backups-" $name)) "readOnly" true)) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-queues
data:
  queues.yaml: |
    {{- $queues | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  {{- include "waypost.family" $ }}
  selector: {{ toJson $own }}
  ports:
    - {name: grpc, port: 7801}
---
{{- if $inPostgres }}
{{ include "waypost.budget" (dict "name" $name "labels" $own) }}
{{- else }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $claim }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  {{- include "waypost.claim" $machine.volume | nindent 2 }}
{{- end }}
---
# Unlike a StatefulSet, a Deployment replaces a pod whose node is lost, and lets its volume be resized.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  {{- /* A restored machine must never run beside the one that it replaces. */}}
  {{- if and $inPostgres (not $machine.restoreFrom) }}
  replicas: {{ $machine.postgres.daemons }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  {{- else }}
  replicas: 1
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{ toJson $own }}
  template:
    metadata:
      labels: {{ toJson $labels }}
      # A daemon applies its queues when it starts.
      annotations: {waypost/queues: {{ sha256sum $queues | quote }}}
    spec:
      hostname: {{ $name }}
      subdomain: qm
      {{- include "waypost.pod" (dict "root" $ "spread" (empty $inPostgres | ternary (omit $labels "waypost/machine") $own) "mayShareZone" (empty $inPostgres) "eachRollout" $inPostgres "callsKubernetes" (include "waypost.takesTokens" $)) | nindent 6 }}
      {{- include "waypost.daemon" (dict "root" $ "app" "qm" "name" $name "command" (list "waypost-queuemanager") "port" 7801
        "resources" $machine.resources "secret" (print $name "-tls") "env" (mergeOverwrite $env $machine.env)
        "secretEnv" $secretEnv "mounts" $mounts "volumes" $volumes) | nindent 6 }}
{{- end }}
{{- end }}
