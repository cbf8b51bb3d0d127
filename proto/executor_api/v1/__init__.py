"""The gRPC protocol. The modules here are generated from the .proto files by `make stubs`."""
