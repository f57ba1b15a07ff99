"""How much time `nbcpu run` adds to a command, as a Markdown table.

    python benchmarks/command.py [PAIRS]

Each pair runs the command alone and under nbcpu, in alternating order. The first row is a control, with nbcpu in
neither. The status is 1 if a run without a page adds 0.5 s or more.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time

LIMIT_S = 0.5
COMMANDS = {
    "`true`": ["true"],
    "`sleep 1`": ["sleep", "1"],
    "a Python loop": [sys.executable, "-c", "sum(n * n for n in range(10_000_000))"],
}
RUN = [sys.executable, "-m", "nbcpu", "run"]


def wall_s(argv: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run(argv, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def added_s(prefix: list[str], command: list[str], pairs: int, folder: str) -> list[float]:
    wall_s(prefix + command, folder)  # fills the caches
    differences = []
    for pair in range(pairs):
        order = [False, True] if pair % 2 else [True, False]
        times = {profiled: wall_s(prefix * profiled + command, folder) for profiled in order}
        differences.append(times[True] - times[False])
    return differences


def main() -> int:
    pairs = int(sys.argv[1]) if sys.argv[1:] else 7
    rows = [("a Python loop", "nothing (control)", [])]
    rows += [(name, "`nbcpu run`", [*RUN, "--"]) for name in COMMANDS]
    rows += [("`sleep 1`", f"`nbcpu run -o {name}`", [*RUN, "-o", name, "--"]) for name in ("p.nbcpu", "p.html")]
    print(f"| command | under | seconds added, median of {pairs} pairs | least to most |\n|---|---|---:|---:|")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for name, label, prefix in rows:
            added = added_s(prefix, COMMANDS[name], pairs, folder)
            median = statistics.median(added)
            missed |= median >= LIMIT_S and "p.html" not in prefix
            print(f"| {name} | {label} | {median:.2f} | {min(added):.2f} to {max(added):.2f} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
