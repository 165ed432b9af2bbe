"""`Kubernetes` and `GKE`: a pod for each attempt."""
