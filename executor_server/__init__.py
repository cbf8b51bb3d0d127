"""The gRPC service, its sessions and its backends."""
