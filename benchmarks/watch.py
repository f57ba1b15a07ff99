"""What %cpuwatch and the live view cost, in a real kernel. Prints Markdown tables.

python benchmarks/watch.py [short] [long] [memory] [--rounds N] [--seconds S]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil
from cost import STEADY_HEAP, with_interval
from profilers import cpu_time

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.kernel import Kernel, Run

SET_UP = f"""
import sys, threading, time
sys.path.insert(0, {str(Path(__file__).parent)!r})
from nbcpu.system.helpers import helper_pids
from profilers import cpu_time
from workloads import timed, training
workload = training()

def own_times():
    others = [each for each in threading.enumerate() if each is not threading.main_thread()]
    in_kernel = sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in others)
    return sum(map(cpu_time, helper_pids())), in_kernel

def measure(steps):
    before, timing, after = own_times(), timed(workload, steps), own_times()
    return [*timing, *(b - a for a, b in zip(before, after))]
"""
# What goes before the cell, its magic, and whether it has a live view.
MODES = {
    "nothing": ("off", "", True),
    "`%cpuwatch`": ("on", "", True),
    "`%%cpuprofile`, no live view": ("off", "%%cpuprofile\n", False),
    "`%%cpuprofile`, live": ("off", "%%cpuprofile\n", True),
}


def seconds_of(kernel: Kernel, cell: str) -> float:
    start = time.perf_counter()
    run = Run(kernel.client.execute(cell, allow_stdin=True))
    kernel._runs[run.id] = run
    kernel.finish(run)
    return time.perf_counter() - start


def short(kernel: Kernel) -> None:
    times = defaultdict(list)
    for switch in ("off", "on") * 5:
        kernel.run(f"%cpuwatch {switch}")
        times[switch] += [1000 * seconds_of(kernel, "x = 1") for _ in range(60)]
    (sampler,) = kernel.value("helper_pids()")
    time.sleep(0.2)
    idle_s = -cpu_time(sampler)
    time.sleep(3)
    idle_s += cpu_time(sampler)
    print("\n| `x = 1`, torch loaded | median, ms | 99th percentile, ms | cells |\n|---|---:|---:|---:|")
    for switch, each in times.items():
        print(
            f"| {switch} | {statistics.median(each):.2f} | {statistics.quantiles(each, n=100)[-1]:.2f} | {len(each)} |"
        )
    print(f"\nIdle for 3 s, the sampler used {1000 * idle_s:.3f} ms of CPU.")


def long(kernel: Kernel, rounds: int, seconds: float) -> None:
    kernel.run("%%cpuprofile\nmeasure(20)")
    steps, runs = round(20 * seconds / kernel.value("measure(20)[2]")), defaultdict(list)
    for turn in range(rounds):
        for name, (switch, magic, is_live) in list(MODES.items())[:: 1 if turn % 2 else -1]:
            kernel.run(f"%cpuwatch {switch}")
            kernel.run(f"import os\nos.environ['NBCPU_VIEW'] = {'' if is_live else 'static'!r}")
            whole_s = seconds_of(kernel, f"{magic}result = measure({steps})")
            steps_s, yardsticks_s, wall_s, *own = kernel.value("result")
            runs[name].append([steps_s / yardsticks_s, *(each / wall_s for each in own), whole_s - wall_s])
    print("\n| under | sampler | kernel's other threads | before and after, ms | by the yardstick |")
    print("|---|---:|---:|---:|---:|")
    for name, results in runs.items():
        paces, sampler, in_kernel, around = zip(*results, strict=True)
        ratios = [pace / plain[0] for pace, plain in zip(paces, runs["nothing"], strict=True)]
        shares = " | ".join(f"{statistics.fmean(each):.2%}" for each in (sampler, in_kernel))
        print(f"| {name} | {shares} | {1000 * statistics.median(around):.0f} | {with_interval(ratios)} |")


def memory() -> None:
    """Every 125th cell is long enough for a profile. History is off, as IPython's own would grow."""
    print("\n| cells | kernel, MB | sampler, MB | profiles kept |\n|---:|---:|---:|---:|")
    with Kernel() as kernel:
        kernel.run("import time\nfrom nbcpu.system.helpers import helper_pids\n%cpuwatch on -o kept")
        for count in range(125, 10_001, 125):
            cells = [*["x = 1"] * 124, "time.sleep(0.55)"]
            for run in [kernel.start(cell, store_history=False) for cell in cells]:
                kernel.finish(run)
            if count % 2500 == 0:
                pids = kernel.pid, *kernel.value("helper_pids()")
                sizes = " | ".join(f"{psutil.Process(pid).memory_info().rss / 1e6:.1f}" for pid in pids)
                print(f"| {count} | {sizes} | {kernel.value('len(kept)')} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["short", "long", "memory"])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=5.0, help="of a long cell")
    arguments = parser.parse_args()
    if {"short", "long"} & set(arguments.parts):
        with Kernel(STEADY_HEAP) as kernel:
            kernel.run(SET_UP)
            if "short" in arguments.parts:
                short(kernel)
            if "long" in arguments.parts:
                long(kernel, arguments.rounds, arguments.seconds)
    if "memory" in arguments.parts:
        memory()


if __name__ == "__main__":
    main()
