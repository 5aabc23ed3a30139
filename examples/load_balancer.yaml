apiVersion: v1
kind: Service
metadata:
  name: shop
  labels: {example.com/balancer: blue}
spec:
  type: LoadBalancer
  ports: [{port: 443}]
---
apiVersion: v1
kind: Service
metadata:
  name: blog
  labels: {example.com/balancer: blue}
spec:
  type: LoadBalancer
  ports: [{port: 443}]
---
apiVersion: v1
kind: Service
metadata:
  name: mail
  labels: {example.com/balancer: green}
spec:
  type: LoadBalancer
  ports: [{port: 25}]
