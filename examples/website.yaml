apiVersion: example.com/v1
kind: Website
metadata:
  name: hello
spec:
  replicas: 2
  html: <h1>Hello from reconcilekit</h1>
