# What an administrator gives each tenant: an account for its Apps to act as, the right for its
# users to make Apps, and a quota.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: deployer
  namespace: shop
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: deployer
  namespace: shop
rules:
  - apiGroups: ["", apps, batch]
    resources: [configmaps, secrets, services, serviceaccounts, deployments, statefulsets, jobs]
    verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: deployer
  namespace: shop
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: deployer
subjects:
  - kind: ServiceAccount
    name: deployer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: app-author
  namespace: shop
rules:
  - apiGroups: [apps.reconcilekit.example.com]
    resources: [apps]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: app-author
  namespace: shop
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: app-author
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: shop-team
---
apiVersion: apps.reconcilekit.example.com/v1
kind: TenantQuota
metadata:
  name: shop
spec:
  weight: 2
  maxWorkers: 8
