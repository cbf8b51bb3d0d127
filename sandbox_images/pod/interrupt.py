"""Signals the pod's first process: `interrupt.py NUMBER`. With 0, it only shows that the pod runs."""

import os
import sys

if __name__ == "__main__":
    os.kill(1, int(sys.argv[1]))
    print("sent")
