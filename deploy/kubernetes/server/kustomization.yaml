# The server has a namespace of its own, so that its right to exec into pods covers only sandboxes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sandgate
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
configMapGenerator:
  - name: sandgate
    files: [sandgate.toml]
images:
  # Build deploy/Dockerfile, push it, and name it here.
  - name: sandgate
    newName: localhost/sandgate
    newTag: 0.1.0
