"""Programs that run in a container beside or before the guest. Each is passed whole to `python -c`."""
