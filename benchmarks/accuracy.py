"""nbcpu's figures against independent ones, as a Markdown table.

    python benchmarks/accuracy.py

Each row runs in a new process on two CPUs. Spin is compared with the user time that passive waiting really saves.
"""

from __future__ import annotations

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.scripts import INTEL_OPENMP, library, profile

LOOP = "for _ in range(150):\n    step()\n    time.sleep(0.01)"
TORCH = "import torch; a = torch.ones(1_000_000); step = lambda: a.add_(1); step()"
NUMPY = "import numpy; a = numpy.ones((300, 300)); step = lambda: a @ a; step()"
PASSIVE = {"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0", "OPENBLAS_THREAD_TIMEOUT": "4"}
CHILDREN = "for _ in range(20): subprocess.run([sys.executable, '-c', 'sum(range(8_000_000))'])"
PRODUCT = "import torch; a = torch.ones(2000, 2000); out = a @ a", "for _ in range(15): torch.mm(a, a, out=out)"


def measures(env: dict[str, str]) -> dict[str, float]:
    children = profile("", CHILDREN, env)
    held = profile("import ctypes", "ctypes.PyDLL(None).usleep(2_000_000)", env)["summary"]
    product = profile(*PRODUCT, env)["summary"]
    figures = {
        "CPU time of 20 brief children, over `getrusage`'s": children["summary"]["cpu_s"] / children["os_s"],
        "intervals observed while a C call holds the GIL": held["samples"] / (held["wall_s"] / 0.01),
        "spin in a large product, over its CPU time": product["spin_s"] / product["cpu_s"],
    }
    runtimes = {
        "GNU OpenMP": (TORCH, {}),
        "LLVM OpenMP": (TORCH, {"LD_PRELOAD": library("omp")}),
        "OpenBLAS": (NUMPY, {}),
    }
    if INTEL_OPENMP.exists():
        runtimes["Intel OpenMP"] = TORCH, {"LD_PRELOAD": str(INTEL_OPENMP)}
    for name, (setup, preload) in runtimes.items():
        spinning, passive = (profile(setup, LOOP, env | preload | more)["summary"] for more in ({}, PASSIVE))
        figures[f"step and sleep, {name}: spin over time saved"] = spinning["spin_s"] / (
            spinning["user_s"] - passive["user_s"]
        )
    return figures


def main() -> None:
    measured, estimated = (measures({"NBCPU_SOURCES": source}) for source in ("perf", "procfs"))
    print("| ratio | with perf | without |\n|---|---:|---:|")
    for name in measured:
        print(f"| {name} | {measured[name]:.2f} | {estimated[name]:.2f} |")


if __name__ == "__main__":
    main()
