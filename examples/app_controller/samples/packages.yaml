# A real repository would fetch its bundle over HTTP or from git.
apiVersion: apps.reconcilekit.example.com/v1
kind: PackageRepository
metadata:
  name: platform
spec:
  fetch:
    - inline:
        paths:
          banner.yaml: |
            apiVersion: apps.reconcilekit.example.com/v1
            kind: Package
            metadata:
              name: banner.1.2.0
            spec:
              refName: banner
              version: 1.2.0
              values:
                text: Welcome
              fetch:
                - inline:
                    paths:
                      banner.yaml: |
                        apiVersion: v1
                        kind: ConfigMap
                        metadata:
                          name: banner
                        data:
                          text: $(values.text)
---
apiVersion: apps.reconcilekit.example.com/v1
kind: App
metadata:
  name: banner
  namespace: shop
spec:
  serviceAccountName: deployer
  packageRef:
    refName: banner
    versionSelection:
      constraints: ^1.0
