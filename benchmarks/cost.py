"""How much each profiler slows a workload down, as a Markdown table.

    python benchmarks/cost.py [--pairs N] [--rival-pairs N] [PROFILER ...]

Each profiler gets a process of its own for each workload. A pair is one run with the profiler and one without, in
random order and timed from inside, so that starting and reporting are left out. The processes take turns, pair by
pair, so that the machine's drift reaches all alike. The interval is a 95% bootstrap interval of the median ratio.
"""

from __future__ import annotations

import argparse
import contextlib
import json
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

RUN_S = 1.0
Counted = Iterator[list[int]]  # the list receives the number of samples


def training() -> Callable[[], None]:
    import torch

    layers = [torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(1024, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    inputs, targets = torch.randn(64 * os.cpu_count(), 512), torch.randint(10, (64 * os.cpu_count(),))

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
    yield []


@contextlib.contextmanager
def with_nbcpu() -> Counted:
    import nbcpu

    with nbcpu.profile() as profile:
        yield (samples := [])
    samples.append(profile.summary.samples)


@contextlib.contextmanager
def with_pyinstrument() -> Counted:
    import pyinstrument

    with pyinstrument.Profiler(interval=0.01) as profiler:
        yield (samples := [])
    samples.append(profiler.last_session.sample_count)


@contextlib.contextmanager
def with_py_spy() -> Counted:
    program = os.path.join(os.path.dirname(sys.executable), "py-spy")
    command = [program, "record", "--rate", "100", "--format", "raw", "-o", "py-spy.txt", "--pid", str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
        spy.stdout.readline()  # it has attached
        yield (samples := [])
        spy.send_signal(signal.SIGINT)
        samples += map(int, re.findall(r"Samples: (\d+)", spy.stdout.read()))


@contextlib.contextmanager
def with_scalene() -> Counted:
    from scalene import scalene_profiler

    # It reports no count of its own, so count the calls of its sample processor.
    processor, calls = scalene_profiler.ScaleneCPUProfiler, []
    process = processor.process_cpu_sample
    processor.process_cpu_sample = lambda *args, **kwargs: calls.append(None) or process(*args, **kwargs)
    scalene_profiler.start()
    yield (samples := [])
    scalene_profiler.stop()
    processor.process_cpu_sample = process
    samples.append(len(calls))


@contextlib.contextmanager
def with_torch_profiler() -> Counted:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        yield []  # it traces every operator, and takes no samples


@contextlib.contextmanager
def with_psutil_thread() -> Counted:
    import psutil

    readings, done, process = [], threading.Event(), psutil.Process()

    def poll() -> None:
        while not done.wait(0.01):
            readings.append((psutil.cpu_times(percpu=True), process.threads()))

    thread = threading.Thread(target=poll)
    thread.start()
    yield (samples := [])
    done.set()
    thread.join()
    samples.append(len(readings))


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


def serve(workload: str, profiler: str) -> None:
    """Run one pair for each line of input."""
    step = WORKLOADS[workload]()
    timed(step, 20)
    steps = round(RUN_S / timed(step, 20) * 20)
    for _ in sys.stdin:
        times, count = {}, []
        for profiled in random.sample([False, True], 2):
            timed(step, max(steps // 20, 1))
            with (PROFILERS[profiler] if profiled else nothing)() as samples:
                times[profiled] = timed(step, steps)
            count += samples
        rate = count[0] / times[True] if count else None
        print("pair", json.dumps([times[True] / times[False], rate]), flush=True)


def start_server(workload: str, profiler: str, folder: str) -> subprocess.Popen[str]:
    arguments = ["--serve", workload, profiler]
    command = [sys.executable, os.path.abspath(__file__), *arguments]
    if profiler == "scalene":
        command = [sys.executable, "-m", "scalene", "run", "--cpu-only", "--off", command[1], "---", *arguments]
    env = os.environ | {"NBCPU_SOURCES": "procfs" if profiler == "nbcpu-procfs" else "perf"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes)


def run_pair(server: subprocess.Popen[str]) -> tuple[float, float | None]:
    print(file=server.stdin, flush=True)
    for line in server.stdout:
        if line.startswith("pair "):
            return json.loads(line[5:])
    raise SystemExit(f"this ended early; is the benchmarks extra installed? {server.args}")


def row(workload: str, profiler: str, pairs: list[tuple[float, float | None]]) -> str:
    ratios, rates = [ratio for ratio, _ in pairs], [rate for _, rate in pairs if rate is not None]
    resampled = sorted(statistics.median(random.choices(ratios, k=len(ratios))) for _ in range(2000))
    interval = f"{resampled[50]:.3f} to {resampled[-51]:.3f}"
    rate = f"{statistics.median(rates):.0f}" if rates else "none"
    return f"| {workload} | {profiler} | {statistics.median(ratios):.3f} | {interval} | {rate} | {len(pairs)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--rival-pairs", type=int, default=20)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("profilers", nargs="*", metavar="PROFILER", help=", ".join(PROFILERS))
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(*arguments.serve)
    print("| workload | profiler | time, with over without | interval | samples a second | pairs |")
    print("|---|---|---:|---:|---:|---:|")
    for workload, make in WORKLOADS.items():
        names = [name for name in arguments.profilers or PROFILERS if make is training or name != "torch.profiler"]
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            servers, pairs = {}, {name: [] for name in names}
            for name in names:
                servers[name] = stack.enter_context(start_server(workload, name, folder))
                run_pair(servers[name])  # warms it up, alone
            for turn in range(1, arguments.pairs + 1):
                for name in random.sample(names, len(names)):
                    if name not in RIVALS or len(pairs[name]) < turn * arguments.rival_pairs / arguments.pairs:
                        pairs[name].append(run_pair(servers[name]))
            print("\n".join(row(workload, name, pairs[name]) for name in names), flush=True)


if __name__ == "__main__":
    main()
