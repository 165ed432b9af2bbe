#!/bin/sh
# The cluster tests' commands for kind on Docker Desktop. docs/kubernetes.md shows their use.
set -eu

case $1 in
    up)
        mkdir -p "$CLUSTER_SHARED"
        kind create cluster --name stagewise --kubeconfig "$CLUSTER_KUBECONFIG" --config - <<END
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes: [{role: control-plane, extraMounts: [{hostPath: "$CLUSTER_SHARED", containerPath: "$CLUSTER_SHARED"}]}]
END
        ;;
    image) # NAME --python X.Y
        echo "FROM python:$4-slim" | docker build --tag "$2" -
        kind load docker-image --name stagewise "$2"
        ;;
    expose) echo "host.docker.internal:$2" ;;
    *)
        echo "usage: $0 up | image NAME --python X.Y | expose PORT" >&2
        exit 2
        ;;
esac
