{{- if not .Values.etcd.existing.endpoints }}
{{- $any := include "waypost.anyAddress" . }}
{{- $own := printf "https://$(NAME).etcd.%s.svc" .Release.Namespace }}
{{- $stem := .Values.internal.kustomize | empty | ternary "/run/tls/tls" "/run/tls/etcd" }}
{{- $members := list }}
{{- range until 3 }}
{{- $members = append $members (printf "etcd-%d=https://etcd-%d.etcd.%s.svc:2380" . . $.Release.Namespace) }}
{{- end }}
{{- include "waypost.headlessService" (dict "root" . "app" "etcd" "ports" (dict "client" 2379 "peer" 2380 "http" 2381)) }}
---
{{ include "waypost.budget" (dict "name" "etcd" "labels" (dict "app" "etcd")) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: etcd
spec:
  serviceName: etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: etcd}
  template:
    metadata:
      labels: {app: etcd}
    spec:
      {{- include "waypost.pod" (dict "root" . "spread" (dict "app" "etcd")) | nindent 6 }}
      containers:
        - name: etcd
          image: {{ quote .Values.etcd.image }}
          command: [etcd]
          env:
            - name: NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # A change to this template would restart a healthy member while another is being replaced.
            - name: ETCD_INITIAL_CLUSTER_STATE
              valueFrom: {configMapKeyRef: {name: etcd-joining, key: state, optional: true}}
            - {name: ETCD_NAME, value: "$(NAME)"}
            - {name: ETCD_DATA_DIR, value: "/var/lib/etcd/data"}
            - {name: ETCD_AUTO_COMPACTION_RETENTION, value: "1h"}
            - name: ETCD_INITIAL_CLUSTER
              value: {{ join "," $members }}
            - {name: ETCD_LISTEN_CLIENT_URLS, value: "https://{{ $any }}:2379"}
            - {name: ETCD_LISTEN_PEER_URLS, value: "https://{{ $any }}:2380"}
            - {name: ETCD_LISTEN_METRICS_URLS, value: "http://{{ $any }}:2381"}
            - {name: ETCD_ADVERTISE_CLIENT_URLS, value: "{{ $own }}:2379"}
            - {name: ETCD_INITIAL_ADVERTISE_PEER_URLS, value: "{{ $own }}:2380"}
            - {name: ETCD_CLIENT_CERT_AUTH, value: "true"}
            - {name: ETCD_TRUSTED_CA_FILE, value: "/run/tls/ca.crt"}
            - {name: ETCD_CERT_FILE, value: "{{ $stem }}.crt"}
            - {name: ETCD_KEY_FILE, value: "{{ $stem }}.key"}
            - {name: ETCD_PEER_CLIENT_CERT_AUTH, value: "true"}
            - {name: ETCD_PEER_TRUSTED_CA_FILE, value: "/run/tls/ca.crt"}
            - {name: ETCD_PEER_CERT_FILE, value: "{{ $stem }}.crt"}
            - {name: ETCD_PEER_KEY_FILE, value: "{{ $stem }}.key"}
            # For `kubectl exec … etcdctl`.
            - {name: ETCDCTL_ENDPOINTS, value: "{{ $own }}:2379"}
            - {name: ETCDCTL_CACERT, value: "/run/tls/ca.crt"}
            - {name: ETCDCTL_CERT, value: "{{ $stem }}.crt"}
            - {name: ETCDCTL_KEY, value: "{{ $stem }}.key"}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: http, containerPort: 2381}
          readinessProbe:
            httpGet: {path: "/health?exclude=NOSPACE", port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: "/health?serializable=true&exclude=NOSPACE", port: http}
            timeoutSeconds: 10
            failureThreshold: 12
          {{- include "waypost.container" .Values.etcd.resources | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            - {name: tls, mountPath: /run/tls}
      volumes:
        - name: tls
          secret: {secretName: {{ .Values.internal.kustomize | empty | ternary "etcd-tls" "etcd" }}, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        {{- include "waypost.claim" .Values.etcd.volume | nindent 8 }}
{{- end }}
