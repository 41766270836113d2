# docs/kubernetes.md explains these. A namespace holds one release.

image:
  repository: waypost
  tag: ""               # Default: the chart's appVersion.
  pullSecrets: []

# Each is a machine of its own, with its own queues, key and Service, NAME.NAMESPACE.svc:7801.
# Yours are added to `office`, unless you give it `enabled: false`.
machines:
  office: {}

# What a machine has unless it says otherwise.
machineDefaults:
  enabled: true         # With false it stops, and its volumes stay.
  volume: {size: 10Gi, storageClass: ""}
  claim: ""             # The volume's name. Default: data-NAME.
  postgres:             # In place of the volume: a Secret with a libpq URL, and how many daemons.
    secret: ""
    key: uri
    daemons: 2
  queues: []            # As in a file for `waypost apply`. Nothing is ever deleted.
  hub:                  # With hosts, shops reach it from outside.
    hosts: []
    port: 443
    annotations: {}     # For its LoadBalancer Service.
    gateway: {}         # In place of that Service: the parentRef of a TLS passthrough listener.
    allowFrom: [0.0.0.0/0, "::/0"]    # Not with a gateway.
  backups: {schedule: "", keep: 7, size: 80Gi, storageClass: ""}
  restoreFrom: ""       # A file on its backups' volume, such as latest.db, or `volume`. See runbooks.md.
  env: {}               # More WAYPOST_ variables.
  resources:
    requests: {cpu: 250m, memory: 256Mi}

directory:
  replicas: 2
  volume: {size: 1Gi, storageClass: ""}
  env: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}

etcd:
  existing:             # With endpoints, no etcd is installed.
    endpoints: []
    secret: ""          # Has ca.crt, tls.crt and tls.key. Empty: no TLS.
  image: quay.io/coreos/etcd:v3.5.21
  volume: {size: 4Gi, storageClass: ""}
  resources:
    requests: {cpu: 100m, memory: 256Mi}

certManager:
  enabled: false        # With false, `waypost certs kubernetes` makes the Secrets.
  issuerRef: {}         # Default: a new CA. etcd always gets one of its own.

tokens:
  enabled: true
  audience: waypost

# With true, a pod waits rather than share a zone with too many of its kind. Nodes must have zones.
requireZones: false
nodeSelector: {}
tolerations: []
ipFamily: IPv4
clusterDomain: cluster.local
networkPolicies: true

monitoring:
  serviceMonitor: false
  prometheusRule: false
  dashboard: false      # A ConfigMap for Grafana's sidecar.
  labels: {}            # For all three.
  manual: docs          # Where alerts' links find runbooks.md.

# Not for users. The project writes its kustomize manifests with this.
internal:
  kustomize: ""
