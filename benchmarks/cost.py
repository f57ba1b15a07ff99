"""How much each profiler slows a workload down, as a Markdown table for each workload.

    python benchmarks/cost.py [--pairs N] [--rival-pairs N] [--seconds S] [--only WORKLOAD] [--keep FILE]
                              [PROFILER ...]

Each profiler gets a process of its own for each workload. A pair is one run with the profiler and one without, timed
from inside, so that starting and reporting are left out. The run without lies in two halves around the other, which
cancels the machine's drift, and the processes take turns, pair by pair.

A ratio is the mean of the pairs without the highest and the lowest fifth, with a 95% bootstrap interval. "By the
yardstick" takes out the machine's changes of speed (see workloads.py), and with them any cost that slows every call
alike, as tracing does. The CPU time of a profiler's own process leaves out interrupts and the caches that it cools.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from profilers import PROFILERS, RIVALS, cpu_time
from workloads import python_loop, timed, training

WORKLOADS = {"training loop on every core": training, "pure Python loop": python_loop}
WARMING_STEPS = 5
# Left alone, glibc gives the gradients' memory back for seconds at a time, and their page faults swamp any cost.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": "1000000000", "MALLOC_MMAP_THRESHOLD_": "33000000"}


class Pair(NamedTuple):
    by_clock: float
    by_yardstick: float
    stacks_a_second: float | None
    own_share: float | None


def serve(name: str, profiler: str) -> None:
    """Run one pair for each line of input, which holds the seconds that a run should take."""
    workload = WORKLOADS[name]()
    print("answer", "null", flush=True)
    for line in sys.stdin:
        timed(workload, WARMING_STEPS)
        half = math.ceil(float(line) / 2 / timed(workload, WARMING_STEPS).wall_s * WARMING_STEPS)
        before = timed(workload, half)
        with PROFILERS[profiler]() as counts:
            own_s = -cpu_time(counts.pid)
            profiled = timed(workload, 2 * half)
            own_s += cpu_time(counts.pid)
        timed(workload, WARMING_STEPS)  # the pool has gone to sleep during the report
        after = timed(workload, half)
        ratio = profiled.steps_s / (before.steps_s + after.steps_s)
        drift = profiled.yardsticks_s / (before.yardsticks_s + after.yardsticks_s)
        amounts = counts.stacks, counts.pid and own_s
        rates = (amount and amount / profiled.wall_s for amount in amounts)
        print("answer", json.dumps(Pair(ratio, ratio / drift, *rates)), flush=True)


def start_server(workload: str, profiler: str, folder: str) -> subprocess.Popen[str]:
    arguments = ["--serve", workload, profiler]
    command = [sys.executable, os.path.abspath(__file__), *arguments]
    if profiler == "scalene":
        command = [sys.executable, "-m", "scalene", "run", "--cpu-only", "--off", command[1], "---", *arguments]
    if profiler == "nbcpu-stops":
        command = [sys.executable, str(Path(__file__).resolve().parents[1] / "tests/no_perf.py"), *command]
    env = os.environ | STEADY_HEAP | {"NBCPU_SOURCES": "procfs" if profiler == "nbcpu-procfs" else "perf"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes)


def answer(server: subprocess.Popen[str]) -> Any:
    for line in server.stdout:
        if line.startswith("answer "):
            return json.loads(line.removeprefix("answer "))
    raise SystemExit(f"this ended early; is the benchmarks extra installed? {server.args}")


def run_pair(server: subprocess.Popen[str], seconds: float) -> Pair:
    print(seconds, file=server.stdin, flush=True)
    return Pair(*answer(server))


def trimmed_mean(values: list[float]) -> float:
    cut = len(values) // 5
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def with_interval(ratios: list[float]) -> str:
    resampled = sorted(trimmed_mean(random.choices(ratios, k=len(ratios))) for _ in range(2000))
    return f"{trimmed_mean(ratios):.3f} ({resampled[50]:.3f} to {resampled[-51]:.3f})"


def row(profiler: str, pairs: list[Pair]) -> str:
    by_clock, by_yardstick, rates, shares = map(list, zip(*pairs, strict=True))
    rate = "none" if None in rates else f"{statistics.median(rates):.0f}"
    share = "none" if None in shares else f"{statistics.fmean(shares):.2%}"
    cells = profiler, with_interval(by_clock), with_interval(by_yardstick), rate, share, str(len(pairs))
    return f"| {' | '.join(cells)} |"


def with_kept(file: Path, title: str, pairs: dict[str, list[Pair]]) -> dict[str, list[Pair]]:
    kept = json.loads(file.read_text()) if file.exists() else {}
    for name, new in pairs.items():
        kept.setdefault(title, {}).setdefault(name, []).extend(new)
    file.write_text(json.dumps(kept))
    return {name: [Pair(*pair) for pair in kept[title][name]] for name in pairs}


def stolen_share(before: Any, after: Any) -> str:
    """Where a virtual machine's hypervisor is short of CPUs, even an idle one is not free to wake."""
    if not hasattr(after, "steal"):
        return "an unknown share"
    stolen, user, system = (getattr(after, name) - getattr(before, name) for name in ("steal", "user", "system"))
    return f"{stolen / (stolen + user + system):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--rival-pairs", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=2.0, help="of one run")
    parser.add_argument("--only", choices=["training", "Python"], help="just that workload")
    parser.add_argument("--keep", type=Path, help="add these pairs to that file's, and report them all")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("profilers", nargs="*", metavar="PROFILER", help=", ".join(PROFILERS))
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(*arguments.serve)
    for workload, make in WORKLOADS.items():
        if arguments.only and arguments.only not in workload:
            continue
        print(f"\n| {workload} | by the clock | by the yardstick | stacks/s | own process | pairs |")
        print("|---|---:|---:|---:|---:|---:|")
        names = [name for name in arguments.profilers or PROFILERS if make is training or name != "torch.profiler"]
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            servers = {name: stack.enter_context(start_server(workload, name, folder)) for name in names}
            pairs = {name: [] for name in names}
            for server in servers.values():
                answer(server)
            for server in servers.values():
                run_pair(server, 0.3)  # warms it up, alone
            before = psutil.cpu_times()
            for turn in range(1, arguments.pairs + 1):
                for name in random.sample(names, len(names)):
                    if name not in RIVALS or len(pairs[name]) < turn * arguments.rival_pairs / arguments.pairs:
                        pairs[name].append(run_pair(servers[name], arguments.seconds))
            if arguments.keep:
                pairs = with_kept(arguments.keep, f"{workload}, {arguments.seconds} s", pairs)
            print("\n".join(row(name, pairs[name]) for name in names))
            print(f"\nThe hypervisor took {stolen_share(before, psutil.cpu_times())} of the CPU time.", flush=True)


if __name__ == "__main__":
    main()
