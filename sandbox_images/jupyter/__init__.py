"""Programs of the `jupyter` backend that run outside the guest. Each is sent whole, as text."""
