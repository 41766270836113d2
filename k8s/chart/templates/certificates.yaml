{{- /* One list of what each workload needs, which cert-manager or `waypost certs kubernetes` issues. */}}
{{- if not .Values.internal.kustomize }}
{{- $namespace := .Release.Namespace }}
{{- $wanted := dict "directory" (dict "group" "waypost:directories" "inside" (include "waypost.directories" . | splitList ",")) }}
{{- if not .Values.etcd.existing.endpoints }}
{{- /* etcd admits whoever has a certificate from its CA, so that must not be the users' CA. */}}
{{- $members := include "waypost.podNames" (dict "root" . "app" "etcd" "count" 3) | splitList "," }}
{{- $_ := set $wanted "etcd" (dict "ca" "etcd" "inside" $members) }}
{{- $_ := set $wanted "etcd-client" (dict "ca" "etcd") }}
{{- end }}
{{- range $name, $machine := include "waypost.machines" . | fromYaml }}
{{- $inside := list (printf "%s.%s.svc" $name $namespace) (printf "%s.qm.%s.svc" $name $namespace) }}
{{- $_ := set $wanted $name (dict "group" "waypost:machines" "inside" $inside "others" (concat (list $name (printf "%s.%s" $name $namespace)) $machine.hub.hosts)) }}
{{- if $machine.backups.schedule }}{{ $_ := set $wanted "backup" (dict "group" "waypost:admins") }}{{ end }}
{{- end }}
{{- $list := list }}
{{- range $name, $each := $wanted }}
{{- $hosts := $each.others | default list }}
{{- range $each.inside }}{{ $hosts = concat $hosts (list . (printf "%s.%s" . $.Values.clusterDomain)) }}{{ end }}
{{- if $hosts }}{{ $hosts = concat $hosts (list "localhost" "127.0.0.1" "::1") }}{{ end }}
{{- $list = append $list (dict "name" $name "groups" (compact (list $each.group)) "hosts" $hosts "ca" ($each.ca | default "")) }}
{{- end }}
{{- if not .Values.certManager.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: certificates
  namespace: {{ $namespace }}
data:
  wanted: {{ toJson $list | quote }}
{{- else }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: self-signed
spec:
  selfSigned: {}
{{- range compact (list (empty .Values.certManager.issuerRef | ternary "ca" "") (hasKey $wanted "etcd" | ternary "etcd-ca" "")) }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ . }}
spec:
  isCA: true
  commonName: Waypost {{ . }}
  secretName: {{ . }}-tls
  duration: 87600h
  # A CA that was renewed with a new key would lock out all that the old one signed.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ . }}
spec:
  ca: {secretName: {{ . }}-tls}
{{- end }}
{{- range $list }}
{{- $addresses := list }}
{{- range .hosts }}{{ if regexMatch "^[0-9.]+$|:" . }}{{ $addresses = append $addresses . }}{{ end }}{{ end }}
{{- $names := .hosts }}
{{- range $addresses }}{{ $names = without $names . }}{{ end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ .name }}
spec:
  commonName: {{ .name }}
  secretName: {{ .name }}-tls
  subject: {organizations: {{ toJson .groups }}}
  dnsNames: {{ toJson $names }}
  ipAddresses: {{ toJson $addresses }}
  usages: [digital signature, client auth{{ if .hosts }}, server auth{{ end }}]
  # It is renewed before Waypost's warning of 30 days.
  duration: 8760h
  renewBefore: 1440h
  privateKey: {algorithm: ECDSA, size: 256}
  issuerRef: {{ empty .ca | ternary ($.Values.certManager.issuerRef | default (dict "name" "ca")) (dict "name" "etcd-ca") | toJson }}
{{- end }}
{{- end }}
{{- end }}
