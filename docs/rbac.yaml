# Everything that stagewise needs in a cluster. The cluster tests run under exactly these rights.
apiVersion: v1
kind: Namespace
metadata: {name: stagewise}
---
# Pods run as this account, which has no rights in the cluster.
apiVersion: v1
kind: ServiceAccount
metadata: {name: worker, namespace: stagewise}
automountServiceAccountToken: false
---
# Airflow acts as this account. On GKE, bind the two roles to Airflow's Google account instead.
apiVersion: v1
kind: ServiceAccount
metadata: {name: airflow, namespace: stagewise}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: stagewise, namespace: stagewise}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete, get, list, watch]}
  # To hand a pod the passwords of templated connections and Variables. Each Secret goes with its pod.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # To say why a worker could not start.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # For failed pulls and mounts, and the autoscaler's decisions.
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: stagewise, namespace: stagewise}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stagewise}
subjects:
  - {kind: ServiceAccount, name: airflow, namespace: stagewise}
---
# Optional. It shows a request that no node can fit, a removed node, and a warm node that has gone.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: stagewise-nodes}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: stagewise-nodes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stagewise-nodes}
subjects:
  - {kind: ServiceAccount, name: airflow, namespace: stagewise}
