{{/* The parts that workloads share. Each takes the root as `.root`, unless it takes only that. */}}

{{/* The machines by name, each with the defaults filled in, as YAML. */}}
{{- define "waypost.machines" -}}
{{- $all := dict }}
{{- range $name, $own := .Values.machines }}
{{- $machine := mergeOverwrite (deepCopy $.Values.machineDefaults) (deepCopy $own) }}
{{- if and $machine.enabled (not $.Values.internal.kustomize) }}{{ $_ := set $all $name $machine }}{{ end }}
{{- end }}
{{- toYaml $all }}
{{- end }}

{{- define "waypost.anyAddress" -}}
{{ eq .Values.ipFamily "IPv6" | ternary "[::]" "0.0.0.0" }}
{{- end }}

{{/* Takes `.app` and `.count`. Gives the DNS names of a StatefulSet's pods, with commas between. */}}
{{- define "waypost.podNames" -}}
{{- range until (int .count) }}{{ if . }},{{ end }}{{ $.app }}-{{ . }}.{{ $.app }}.{{ $.root.Release.Namespace }}.svc{{ end }}
{{- end }}

{{- define "waypost.family" -}}
{{- if eq .Values.ipFamily "IPv6" }}
  ipFamilies: [IPv6]
{{- end }}
{{- end }}

{{/* Takes `.app` and `.ports`. */}}
{{- define "waypost.headlessService" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .app }}
  labels: {app: {{ .app }}}
spec:
  # It gives each pod a name, from the pod's first moment.
  clusterIP: None
  publishNotReadyAddresses: true
  {{- include "waypost.family" .root }}
  selector: {app: {{ .app }}}
  ports:
    {{- range $name, $port := .ports }}
    - {name: {{ $name }}, port: {{ $port }}}
    {{- end }}
{{- end }}

{{/* Takes `.name` and `.labels`. */}}
{{- define "waypost.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ toJson .labels }}
{{- end }}

{{/* Takes a mapping with `size` and `storageClass`. */}}
{{- define "waypost.claim" -}}
accessModes: [ReadWriteOnce]
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests: {storage: {{ .size }}}
{{- end }}

{{/*
Takes `.spread`, the labels of the pods to keep apart, and `.callsKubernetes`. `.mayShareZone` is for
pods that stand in for no other. With `.eachRollout`, pods that are about to be replaced do not count.
*/}}
{{- define "waypost.pod" -}}
{{- $values := .root.Values -}}
automountServiceAccountToken: {{ .callsKubernetes | default false }}
{{- if .callsKubernetes }}
serviceAccountName: waypost
{{- end }}
# A Service would otherwise add variables such as WAYPOST_PORT.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with $values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with .spread }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: topology.kubernetes.io/zone
    whenUnsatisfiable: {{ and $values.requireZones (not $.mayShareZone) | ternary "DoNotSchedule" "ScheduleAnyway" }}
    nodeTaintsPolicy: Honor
    {{- if $.eachRollout }}
    matchLabelKeys: [pod-template-hash]
    {{- end }}
    labelSelector:
      matchLabels: {{ toJson . }}
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes the container's resources. */}}
{{- define "waypost.container" -}}
resources: {{ toJson . }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "waypost.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes a mapping of variables. */}}
{{- define "waypost.env" -}}
{{- $lines := list }}
{{- range $name, $value := . }}
{{- $text := kindIs "float64" $value | ternary (int64 $value) $value | toString }}
{{- $lines = append $lines (printf "- {name: %s, value: %s}" $name (toJson $text)) }}
{{- end }}
{{- join "\n" $lines }}
{{- end }}

{{/*
A daemon's pod, from `containers` on. Takes `.app`, `.command`, `.port`, `.resources`, `.env`, and
`.secret`, which has its key. `.name` is its name, or else `.fields` has NAME, from a field of the pod.
`.secretEnv`, `.mounts` and `.volumes` are added to the rest.
*/}}
{{- define "waypost.daemon" -}}
{{- $values := .root.Values }}
{{- $any := include "waypost.anyAddress" .root }}
{{- $stem := $values.internal.kustomize | empty | ternary "tls" "$(NAME)" }}
{{- $env := dict
  "WAYPOST_NAME" (.name | default "$(NAME)")
  "WAYPOST_DATA" "/var/lib/waypost/data"
  "WAYPOST_LISTEN" (printf "%s:%d" $any .port)
  "WAYPOST_HTTP" (printf "%s:%d" $any (add .port 2000))
  "WAYPOST_LOG_FORMAT" "json"
  "WAYPOST_CA" "/run/tls/ca.crt"
  "WAYPOST_CERT" (printf "/run/tls/%s.crt" $stem)
  "WAYPOST_KEY" (printf "/run/tls/%s.key" $stem)
  "WAYPOST_NO_ANONYMOUS" "true" }}
{{- if include "waypost.takesTokens" .root }}
{{- $_ := set $env "WAYPOST_CLUSTER_TOKENS" "/var/run/secrets/kubernetes.io/serviceaccount" }}
{{- $_ := set $env "WAYPOST_TOKEN_AUDIENCE" $values.tokens.audience }}
{{- end -}}
containers:
  - name: {{ .app }}
    image: {{ include "waypost.image" .root | quote }}
    command: {{ toJson .command }}
    env:
      {{- range $name, $field := .fields }}
      - name: {{ $name }}
        valueFrom: {fieldRef: {fieldPath: {{ $field }}}}
      {{- end }}
      {{- include "waypost.env" (mergeOverwrite $env .env) | nindent 6 }}
      {{- range $name, $source := .secretEnv }}
      - name: {{ $name }}
        valueFrom: {secretKeyRef: {{ toJson $source }}}
      {{- end }}
      {{- if $values.internal.kustomize }}
      - name: WAYPOST_TOKEN_KEYS
        valueFrom: {configMapKeyRef: {name: tokens, key: file, optional: true}}
      - name: WAYPOST_TOKEN_ISSUER
        valueFrom: {configMapKeyRef: {name: tokens, key: issuer, optional: true}}
      {{- end }}
    ports:
      - {name: grpc, containerPort: {{ .port }}}
      - {name: http, containerPort: {{ add .port 2000 }}}
    # An upgrade may migrate the database first, which starts over if it is killed.
    startupProbe:
      httpGet: {path: /healthz, port: http}
      periodSeconds: 2
      failureThreshold: 1800
    readinessProbe:
      httpGet: {path: /readyz, port: http}
      periodSeconds: 2
      timeoutSeconds: 5
    livenessProbe:
      httpGet: {path: /healthz, port: http}
      timeoutSeconds: 10
      failureThreshold: 12
    {{- include "waypost.container" .resources | nindent 4 }}
    volumeMounts:
      - {name: data, mountPath: /var/lib/waypost}
      - {name: tls, mountPath: /run/tls}
      - {name: tmp, mountPath: /tmp}
      {{- if $values.internal.kustomize }}
      - {name: tokens, mountPath: /run/tokens}
      {{- end }}
      {{- range $name, $path := .mounts }}
      - {name: {{ $name }}, mountPath: {{ $path }}}
      {{- end }}
volumes:
  - name: tls
    secret: {secretName: {{ .secret }}, defaultMode: 0440}
  - name: tmp
    emptyDir: {}
  {{- if $values.internal.kustomize }}
  - name: tokens
    configMap: {name: tokens, optional: true}
  {{- end }}
  {{- range $name, $source := .volumes }}
  - name: {{ $name }}
    {{- toYaml $source | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "waypost.takesTokens" -}}
{{ and .Values.tokens.enabled (not .Values.internal.kustomize) | ternary "true" "" }}
{{- end }}

{{- define "waypost.directories" -}}
{{ include "waypost.podNames" (dict "root" . "app" "directory" "count" .Values.directory.replicas) }}
{{- end }}
