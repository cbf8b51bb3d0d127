"""Run each as `python -m benchmarks.NAME`. docs/benchmarks.md explains their tables."""

import os

# They measure servers of their own, and never one that the developer's environment names.
os.environ.pop("SANDGATE_SERVER", None)
