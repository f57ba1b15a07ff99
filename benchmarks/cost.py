"""How much each profiler slows a workload down, as a Markdown table for each workload.

    python benchmarks/cost.py [--pairs N] [--rival-pairs N] [--seconds S] [--only WORKLOAD] [PROFILER ...]

Each profiler gets a process of its own for each workload. A pair is one run with the profiler and one without, timed
from inside, so that starting and reporting are left out. The run without lies in two halves around the other, which
cancels the machine's drift, and the processes take turns, pair by pair.

The ratio is the mean of the pairs without the highest and the lowest fifth, with a 95% bootstrap interval. The CPU
time of a profiler's own process is far less noisy, but leaves out interrupts and the caches that it cools.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

WARMING_STEPS = 5


@dataclass
class Counts:
    samples: int | None = None
    pid: int | None = None  # of the profiler's own process, if it has one


class Pair(NamedTuple):
    ratio: float
    samples_a_second: float | None
    own_share: float | None


Counted = Iterator[Counts]


def training() -> Callable[[], None]:
    import torch

    torch.set_num_threads(cpus := len(os.sched_getaffinity(0)))  # its default leaves each core's second CPU free
    layers = [torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(1024, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    inputs, targets = torch.randn(64 * cpus, 512), torch.randint(10, (64 * cpus,))

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    return step


def python_loop() -> Callable[[], None]:
    def mix(total: int, number: int) -> int:
        return (total + number) & 255

    def step() -> None:
        total = 0
        for number in range(50_000):
            total = mix(total, number)

    return step


@contextlib.contextmanager
def nothing() -> Counted:
    yield Counts()


@contextlib.contextmanager
def with_nbcpu() -> Counted:
    import nbcpu
    from nbcpu.machine.helpers import helper_pids

    with nbcpu.profile() as profile:
        yield (counts := Counts(pid=helper_pids()[0]))
    counts.samples = profile.summary.samples


@contextlib.contextmanager
def with_pyinstrument() -> Counted:
    import pyinstrument

    with pyinstrument.Profiler(interval=0.01) as profiler:
        yield (counts := Counts())
    counts.samples = profiler.last_session.sample_count


@contextlib.contextmanager
def with_py_spy() -> Counted:
    program = os.path.join(os.path.dirname(sys.executable), "py-spy")
    command = [program, "record", "--rate", "100", "--format", "raw", "-o", "py-spy.txt", "--pid", str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
        spy.stdout.readline()  # it has attached
        yield (counts := Counts(pid=spy.pid))
        spy.send_signal(signal.SIGINT)
        counts.samples = int(re.findall(r"Samples: (\d+)", spy.stdout.read())[0])


@contextlib.contextmanager
def with_scalene() -> Counted:
    from scalene import scalene_profiler

    # It reports no count of its own, so count the calls of its sample processor.
    processor, calls = scalene_profiler.ScaleneCPUProfiler, []
    process = processor.process_cpu_sample
    processor.process_cpu_sample = lambda *args, **kwargs: calls.append(None) or process(*args, **kwargs)
    scalene_profiler.start()
    yield (counts := Counts())
    scalene_profiler.stop()
    processor.process_cpu_sample = process
    counts.samples = len(calls)


@contextlib.contextmanager
def with_torch_profiler() -> Counted:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        yield Counts()  # it traces every operator, and takes no samples


@contextlib.contextmanager
def with_psutil_thread() -> Counted:
    import psutil

    readings, done, process = [], threading.Event(), psutil.Process()

    def poll() -> None:
        while not done.wait(0.01):
            readings.append((psutil.cpu_times(percpu=True), process.threads()))

    thread = threading.Thread(target=poll)
    thread.start()
    yield (counts := Counts())
    done.set()
    thread.join()
    counts.samples = len(readings)


WORKLOADS = {"training loop on every core": training, "pure Python loop": python_loop}
PROFILERS = {
    "nothing": nothing,
    "nbcpu": with_nbcpu,
    "nbcpu-procfs": with_nbcpu,
    "pyinstrument": with_pyinstrument,
    "py-spy": with_py_spy,
    "scalene": with_scalene,
    "torch.profiler": with_torch_profiler,
    "psutil-thread": with_psutil_thread,
}
RIVALS = list(PROFILERS)[3:]


def timed(step: Callable[[], None], steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return time.perf_counter() - start


def cpu_time(pid: int | None) -> float:
    files = Path(f"/proc/{pid}/task").glob("*/schedstat") if pid else ()
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def serve(workload: str, profiler: str) -> None:
    """Run one pair for each line of input, which holds the seconds that a run should take."""
    step = WORKLOADS[workload]()
    print("answer", "null", flush=True)
    for line in sys.stdin:
        timed(step, WARMING_STEPS)
        half = math.ceil(float(line) / 2 / timed(step, WARMING_STEPS) * WARMING_STEPS)
        plain_s = timed(step, half)
        with PROFILERS[profiler]() as counts:
            before_s = cpu_time(counts.pid)
            profiled_s = timed(step, 2 * half)
            own_s = cpu_time(counts.pid) - before_s
        timed(step, WARMING_STEPS)  # the pool has gone to sleep during the report
        plain_s += timed(step, half)
        rate, share = counts.samples and counts.samples / profiled_s, counts.pid and own_s / profiled_s
        print("answer", json.dumps(Pair(profiled_s / plain_s, rate, share)), flush=True)


def start_server(workload: str, profiler: str, folder: str) -> subprocess.Popen[str]:
    arguments = ["--serve", workload, profiler]
    command = [sys.executable, os.path.abspath(__file__), *arguments]
    if profiler == "scalene":
        command = [sys.executable, "-m", "scalene", "run", "--cpu-only", "--off", command[1], "---", *arguments]
    env = os.environ | {"NBCPU_SOURCES": "procfs" if profiler == "nbcpu-procfs" else "perf"}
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


def row(profiler: str, pairs: list[Pair]) -> str:
    ratios, rates, shares = map(list, zip(*pairs, strict=True))
    resampled = sorted(trimmed_mean(random.choices(ratios, k=len(ratios))) for _ in range(2000))
    ratio = f"{trimmed_mean(ratios):.3f} | {resampled[50]:.3f} to {resampled[-51]:.3f}"
    rate = "none" if None in rates else f"{statistics.median(rates):.0f}"
    share = "none" if None in shares else f"{statistics.fmean(shares):.1%}"
    return f"| {profiler} | {ratio} | {rate} | {share} | {len(pairs)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--rival-pairs", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=2.0, help="of one run")
    parser.add_argument("--only", choices=["training", "Python"], help="just that workload")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("profilers", nargs="*", metavar="PROFILER", help=", ".join(PROFILERS))
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(*arguments.serve)
    for workload, make in WORKLOADS.items():
        if arguments.only and arguments.only not in workload:
            continue
        print(f"\n| {workload} | time, with over without | interval | samples a second | own process | pairs |")
        print("|---|---:|---:|---:|---:|---:|")
        names = [name for name in arguments.profilers or PROFILERS if make is training or name != "torch.profiler"]
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            servers = {name: stack.enter_context(start_server(workload, name, folder)) for name in names}
            pairs = {name: [] for name in names}
            for server in servers.values():
                answer(server)
            for server in servers.values():
                run_pair(server, 0.3)  # warms it up, alone
            for turn in range(1, arguments.pairs + 1):
                for name in random.sample(names, len(names)):
                    if name not in RIVALS or len(pairs[name]) < turn * arguments.rival_pairs / arguments.pairs:
                        pairs[name].append(run_pair(servers[name], arguments.seconds))
            print("\n".join(row(name, pairs[name]) for name in names), flush=True)


if __name__ == "__main__":
    main()
