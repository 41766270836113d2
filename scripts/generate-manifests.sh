#!/usr/bin/env bash
# Writes the kustomize manifests from the Helm chart, into k8s/ or into the folder given.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-k8s}
helm=$(.venv/bin/python -m tests.lab.programs helm)
mkdir -p "$out/base" "$out/overlays/per-node"

heading() { echo "# Written from k8s/chart by \`make generate\`. Change it there."; }
render() {
    heading
    "$helm" template waypost k8s/chart -n waypost --kube-version 1.34 --set "internal.kustomize=$1" -s "templates/$2.yaml" |
        grep -v '^# Source: \|^$'
}

for part in etcd directory network; do
    render StatefulSet "$part" >"$out/base/$part.yaml"
done
render StatefulSet kustomize >"$out/base/queuemanager.yaml"
render DaemonSet kustomize >"$out/overlays/per-node/daemonset.yaml"
{ heading && cat k8s/chart/files/alerts.yaml; } >"$out/alerts.yaml"
