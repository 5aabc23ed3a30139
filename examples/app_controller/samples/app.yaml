apiVersion: apps.reconcilekit.example.com/v1
kind: App
metadata:
  name: hello
  namespace: shop
spec:
  serviceAccountName: deployer
  values:
    greeting: Hello, shop
  fetch:
    - inline:
        paths:
          page.yaml: |
            apiVersion: v1
            kind: ConfigMap
            metadata:
              name: hello
            data:
              index.html: <h1>$(values.greeting)</h1>
