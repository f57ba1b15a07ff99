"""The sampler's own CPU time beside a training loop on every core, by the length of the cell, as a Markdown table.

    python benchmarks/own_time.py

A team loses this time at its barriers. It is far less noisy than the ratios of cost.py, and shows how much of the
cost is paid once a cell. Each figure is the median of the runs.
"""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable

from profilers import cpu_time, with_nbcpu
from workloads import training


def own_share(step: Callable[[], object], seconds: float) -> float:
    with with_nbcpu() as counts:
        before_s, started = cpu_time(counts.pid), time.perf_counter()
        while (took_s := time.perf_counter() - started) < seconds:
            step()
        return (cpu_time(counts.pid) - before_s) / took_s


def main() -> None:
    step = training().step
    own_share(step, 1)
    print("| cell, s | with perf, of a core | without | runs |")
    print("|---:|---:|---:|---:|")
    for seconds, runs in ((0.5, 5), (2, 3), (10, 1)):
        shares = []
        for os.environ["NBCPU_SOURCES"] in ("perf", "procfs"):
            shares.append(statistics.median(own_share(step, seconds) for _ in range(runs)))
        print(f"| {seconds} | {shares[0]:.2%} | {shares[1]:.2%} | {runs} |", flush=True)


if __name__ == "__main__":
    main()
