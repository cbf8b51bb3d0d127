apiVersion: v1
kind: Namespace
metadata:
  name: sandgate
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandgate
  namespace: sandgate
