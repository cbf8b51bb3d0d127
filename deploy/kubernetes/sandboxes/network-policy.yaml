# Nothing goes in or out. The server reaches a sandbox through the kubelet, and carries whatever
# traffic the session's rule allows.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandgate-closed
spec:
  podSelector:
    matchLabels: {sandgate.network: closed}
  policyTypes: [Ingress, Egress]
---
# An embedded server's session with network=True uses the pod's own network, outwards only.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandgate-open
spec:
  podSelector:
    matchLabels: {sandgate.network: open}
  policyTypes: [Ingress]
---
# The server checks that a closed pod cannot reach a target which a control pod can. The target lets
# both in, so that only the closed pod's own egress rule can stop it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandgate-check
spec:
  podSelector:
    matchLabels: {sandgate.network: check}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {sandgate.role: probe}
  egress:
    - to:
        - podSelector:
            matchLabels: {sandgate.network: check}
