"""What surrounds the code: files, processes, packages and the network."""
