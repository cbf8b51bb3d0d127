apiVersion: v1
kind: Service
metadata:
  name: sandgate
spec:
  selector: {app.kubernetes.io/name: sandgate}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
