apiVersion: v1
kind: ConfigMap
metadata:
  name: limits
data:
  max-connections: "100"
---
apiVersion: fleet.example.com/v1
kind: ConfigCopy
metadata:
  name: limits
spec:
  configMap: limits
  clusterSelector: {}
