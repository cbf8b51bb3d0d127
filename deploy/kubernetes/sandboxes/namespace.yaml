apiVersion: v1
kind: Namespace
metadata:
  name: sandgate-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
