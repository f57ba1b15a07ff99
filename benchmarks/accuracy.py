"""nbcpu's figures against independent ones, as a Markdown table.

    python benchmarks/accuracy.py

Each row runs in a new process on two CPUs. Spin is compared with the user time that passive waiting really saves.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.scripts import INTEL_OPENMP, library, profiles

LOOP = "for _ in range(100):\n    step()\n    time.sleep(0.01)"
TORCH = "import torch; a = torch.ones(1_000_000); step = lambda: a.add_(1); step()"
NUMPY = "import numpy; a = numpy.ones((300, 300)); step = lambda: a @ a; step()"
PASSIVE = {"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0", "OPENBLAS_THREAD_TIMEOUT": "4"}
CHILDREN = "for _ in range(20): subprocess.run([sys.executable, '-c', 'sum(range(3_000_000))'])"
PRODUCT = "import torch; a = torch.ones(2000, 2000); out = a @ a", "for _ in range(8): torch.mm(a, a, out=out)"


SOURCES = "perf", "procfs"


def both(setup: str, block: str, env: dict[str, str] | None = None) -> list[dict[str, Any]]:
    """The block's summary with perf and without."""
    runs = profiles(setup, [(block, source) for source in SOURCES], env)
    return [run["summary"] | {"os_s": run["os_s"]} for run in runs]


def rows() -> Iterator[tuple[str, list[float]]]:
    yield "CPU time of 20 brief children, over `getrusage`'s", [s["cpu_s"] / s["os_s"] for s in both("", CHILDREN)]
    held = both("import ctypes", "ctypes.PyDLL(None).usleep(1_000_000)")
    yield "intervals with a sample while a C call holds the GIL", [s["samples"] * 0.01 / s["wall_s"] for s in held]
    yield "spin in a large product, over its CPU time", [s["spin_s"] / s["cpu_s"] for s in both(*PRODUCT)]
    runtimes = {
        "GNU OpenMP": (TORCH, {}),
        "LLVM OpenMP": (TORCH, {"LD_PRELOAD": library("omp")}),
        "OpenBLAS": (NUMPY, {}),
    }
    if INTEL_OPENMP.exists():
        runtimes["Intel OpenMP"] = TORCH, {"LD_PRELOAD": str(INTEL_OPENMP)}
    for name, (setup, preload) in runtimes.items():
        pairs = zip(both(setup, LOOP, preload), both(setup, LOOP, preload | PASSIVE), strict=True)
        ratios = [spinning["spin_s"] / (spinning["user_s"] - passive["user_s"]) for spinning, passive in pairs]
        yield f"step and sleep, {name}: spin over time saved", ratios


def main() -> None:
    print("| ratio | with perf | without |\n|---|---:|---:|")
    for name, (measured, estimated) in rows():
        print(f"| {name} | {measured:.2f} | {estimated:.2f} |", flush=True)


if __name__ == "__main__":
    main()
