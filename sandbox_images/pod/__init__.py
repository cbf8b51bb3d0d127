"""The small programs that run in a Kubernetes pod beside the guest."""
