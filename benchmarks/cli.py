"""Times `sandgate --help` beside a Python that does nothing.

python benchmarks/cli.py [--runs N]
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time

COMMANDS = {
    "python -c pass": ["-c", "pass"],
    "sandgate --help": ["-m", "sandgate", "--help"],
    "sandgate run --help": ["-m", "sandgate", "run", "--help"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    times: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for _ in range(parser.parse_args().runs):
        for name, arguments in COMMANDS.items():
            began = time.perf_counter()
            subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
            times[name].append(1000 * (time.perf_counter() - began))
    for name, taken in times.items():
        print(f"{name:<22} median {statistics.median(taken):5.0f} ms, best {min(taken):5.0f} ms")


if __name__ == "__main__":
    main()
