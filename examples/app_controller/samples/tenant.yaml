# What an administrator gives each tenant: an account for its Apps to act as, and a quota.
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
  - apiGroups: ["", apps]
    resources: [configmaps, secrets, services, deployments]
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
apiVersion: apps.reconcilekit.example.com/v1
kind: TenantQuota
metadata:
  name: shop
spec:
  weight: 2
  maxWorkers: 8
