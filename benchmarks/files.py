"""Files: a folder on its way in and out, a step among many files, and listings, each beside its floor."""

from __future__ import annotations

import io
import itertools
import os
import sys
import tarfile
import tempfile
import tracemalloc
from pathlib import Path

from benchmarks.support.measuring import MB, heading, medians, milliseconds, row, seconds, value
from sandgate import Sandbox

RUNS = 5
PER_FOLDER = 50
EXTRACT = "import tarfile\nwith tarfile.open('in.tar') as tar:\n    tar.extractall({!r})"
COLLECT_PATHS = (
    "import os, time\npaths = [f'{folder}/{name}' for folder, _, names in os.walk('.') for name in names]"
)
STAT = "began = time.perf_counter()\nfor path in paths: os.stat(path)\ntime.perf_counter() - began"


def fill(top: Path) -> dict[int, Path]:
    """Make 50,000 files, and return a folder among them for each size."""
    for parts in itertools.product(range(5), range(2), range(5), range(1000 // PER_FOLDER)):
        folder = top.joinpath(*map(str, parts))
        folder.mkdir(parents=True)
        for number in range(PER_FOLDER):
            (folder / f"file{number}.py").write_bytes(os.urandom(500))
    return {50_000: top, 10_000: top / "0", 5000: top / "0/0", 1000: top / "0/0/0"}


def copying(backend: str, source: Path, count: int) -> None:
    def by_tar(to: str) -> None:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(source, ".")
        box.write_file("in.tar", archive.getvalue())
        value(box, EXTRACT.format(to))

    def measure() -> tuple[float, float, float]:
        number = next(numbers)
        return (
            seconds(lambda: by_tar(f"tar{number}")),
            seconds(lambda: box.upload(source, f"up{number}")),
            seconds(lambda: box.download(f"up{number}", Path(out, str(number)))),
        )

    numbers = itertools.count()
    with Sandbox(backend) as box, tempfile.TemporaryDirectory() as out:
        floor, upload, download = medians(measure, RUNS if count <= 1000 else 1)
        tracemalloc.start()
        box.upload(source, "traced")
        peak = tracemalloc.get_traced_memory()[1] / MB
        tracemalloc.stop()
    times = map(milliseconds, (floor, upload, download))
    row(f"{count:,} files, {backend}", *times, f"{upload / floor:.2f}", f"{peak:.1f}")


def stepping(backend: str, source: Path) -> None:
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(source) for name in names]

    def stat_here() -> None:
        for path in paths:
            os.stat(path)

    def measure() -> tuple[float, float]:
        return value(box, STAT) + seconds(stat_here), seconds(lambda: value(box, "1"))

    with tempfile.TemporaryDirectory() as out, Sandbox(backend, files=[source], output_dir=out) as box:
        value(box, COLLECT_PATHS)
        stat, step = medians(measure, 15 if len(paths) <= 5000 else 3)
    row(f"{len(paths):,} files, {backend}", milliseconds(stat), milliseconds(step), f"{step / stat:.2f}")


def listing(box: Sandbox, count: int) -> None:
    value(
        box, f"import os\nos.mkdir('{count}')\nfor n in range({count}): open(f'{count}/{{n}}', 'w').close()"
    )
    stat = seconds(lambda: value(box, f"[entry.stat() for entry in os.scandir('{count}')] and 0"))
    listed = seconds(lambda: box.list_files(str(count)))
    row(f"{count:,} files", milliseconds(stat), milliseconds(listed), f"{listed / count * 1e6:.1f}")


def main(backends: list[str]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folders = fill(Path(temporary, "project"))
        # Only the first backend is also measured at ten times the size.
        cases = [(backends[0], 1), (backends[0], 10), *((backend, 1) for backend in backends[1:])]
        columns = "tar, write_file, extract", "upload", "download", "upload / tar", "Client's peak, MB"
        heading("Copying small files", "In ms", *columns)
        for backend, scale in cases:
            copying(backend, folders[1000 * scale], 1000 * scale)
        heading("A step among unchanged files", "In ms", "A stat of each, both sides", "Step", "Step / stat")
        for backend, scale in cases:
            stepping(backend, folders[5000 * scale])
    heading("Listing one folder", "In ms", "scandir and stat, inside", "list_files", "µs a file")
    with Sandbox(backends[0]) as box:
        for count in (5000, 50_000):
            listing(box, count)


if __name__ == "__main__":
    main(sys.argv[1:] or ["docker", "wasm"])
