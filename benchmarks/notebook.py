"""What nbcpu costs a notebook. Prints a Markdown table: python benchmarks/notebook.py"""

from __future__ import annotations

import json
import statistics
import sys
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.kernel import Kernel

EMPTY = "%%cpuprofile\npass"
TRAINING_SET_UP = """import time, torch
model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs, labels = torch.randn(64, 512), torch.randint(10, (64,))"""
TRAINING = """%%cpuprofile
for _ in range(150):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    time.sleep(0.01)"""


def seconds_of(kernel: Kernel, cell: str) -> float:
    """From sending the cell until the kernel is idle, with all its output received."""
    start = time.perf_counter()
    kernel.run(cell)
    return time.perf_counter() - start


def spread(times: list[float]) -> str:
    return f"{statistics.median(times):.3f} s (median of {len(times)}; slowest {max(times):.3f} s)"


def loading() -> list[tuple[str, str, str]]:
    times = []
    for _ in range(7):
        with Kernel(load=False) as kernel:
            times.append(seconds_of(kernel, "%load_ext nbcpu"))
    return [("`%load_ext nbcpu`", spread(times), "under 0.15 s")]


def with_torch() -> list[tuple[str, str, str]]:
    with Kernel() as kernel:
        kernel.run(TRAINING_SET_UP)
        runs = [kernel.run(TRAINING) for _ in range(5)]
        times = [seconds_of(kernel, EMPTY) for _ in range(21)][1:]
    size = sum(len(json.dumps(run.of("display_data"), indent=1)) for run in runs)
    return [
        ("Empty cell with its view, torch loaded", spread(times), "under 0.5 s"),
        ("Five results of a 150-step training loop, saved", f"{size / 1000:.0f} KB", "under 500 KB"),
    ]


def many_profiles() -> list[tuple[str, str, str]]:
    times, threads, descriptors, megabytes = [], [], [], []
    with Kernel() as kernel:
        process = psutil.Process(kernel.pid)
        for count in range(1, 501):
            times.append(seconds_of(kernel, EMPTY))
            if count in (1, 100, 250, 500):
                threads.append(str(process.num_threads()))
                descriptors.append(str(process.num_fds()))
                megabytes.append(f"{process.memory_info().rss / 1e6:.1f}")
    return [
        ("Empty cell with its view, first use", f"{times[0]:.3f} s", ""),
        ("Empty cell with its view, later uses", spread(times[1:]), "under 0.5 s"),
        ("Kernel's threads after 1, 100, 250, 500 profiles", ", ".join(threads), "no growth"),
        ("Its descriptors", ", ".join(descriptors), "no growth"),
        ("Its resident memory, MB", ", ".join(megabytes), "levels off"),
    ]


def main() -> None:
    print("| what | measured | goal |\n|---|---|---|")
    for measure in (loading, many_profiles, with_torch):
        for row in measure():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
