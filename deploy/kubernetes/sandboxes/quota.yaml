# The bound on all replicas together: sessions, warm pods, and three pods for each network check.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: sandgate
spec:
  hard:
    pods: "500"
