"""How soon a re-run of a small torch cell starts, and what a prepared process costs while it waits.

python benchmarks/rerun.py [--repeats N] [--idle SECONDS]
"""

import argparse
import contextlib
import statistics
import sys
import time

import psutil
import torch

from nbcpu.api.rerun import CellCopy
from nbcpu.experiments.trials.servers import IDLE_S
from nbcpu.model.settings import Settings
from nbcpu.system.helpers import helper_pids

CELL = """print(time.perf_counter())
for _ in range(20):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
"""


def new_copy():
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    namespace = {"time": time, "model": model, "batch": torch.randn(64, 256)}
    return CellCopy(CELL, CELL, namespace | {"optimizer": torch.optim.Adam(model.parameters())})


def start_s(copy, settings):
    """From the call, which includes copying the inputs, to the cell's first line."""
    printed, clicked = [], time.perf_counter()
    copy.run(settings, on_output=lambda stream, text: stream == "stdout" and printed.append(text))
    return float("".join(printed)) - clicked


def helpers():
    supervisors = [psutil.Process(pid) for pid in helper_pids()]
    return [process for supervisor in supervisors for process in (supervisor, *supervisor.children(recursive=True))]


def cpu_s(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def prepare(copy):
    copy.prepare()
    before = -1.0
    while (used := cpu_s(helpers())) != before:
        before = used
        time.sleep(0.3)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--idle", type=float, default=IDLE_S + 5, help="how long to watch the idle process")
    args = parser.parse_args()
    starts = {"not prepared": [], "prepared": [], "prepared, then another thread count": []}
    for _ in range(args.repeats):
        with contextlib.closing(new_copy()) as copy:
            starts["not prepared"].append(start_s(copy, Settings()))
        with contextlib.closing(new_copy()) as copy:
            prepare(copy)
            starts["prepared"].append(start_s(copy, Settings()))
            starts["prepared, then another thread count"].append(start_s(copy, Settings(threads=1)))
    print(f"| from the click to the cell's first line | median of {args.repeats}, s | longest, s |\n|---|---|---|")
    for name, times in starts.items():
        print(f"| {name} | {statistics.median(times):.2f} | {max(times):.2f} |")

    with contextlib.closing(new_copy()) as copy:
        asked = time.monotonic()
        prepare(copy)
        idle, since = helpers(), time.monotonic()
        first = last = cpu_s(idle)
        memory = sum(process.memory_info().rss for process in idle)
        while any(map(is_alive, idle)) and time.monotonic() - since < args.idle:
            with contextlib.suppress(psutil.NoSuchProcess):
                if time.monotonic() - asked < IDLE_S - 1:  # leaving is not idling
                    last, watched_s = cpu_s(idle), time.monotonic() - since
            time.sleep(0.5)
        left = "still there" if any(map(is_alive, idle)) else f"{time.monotonic() - asked:.0f} s"
    print("\n| idle processes | memory, MB | watched, s | CPU time, s | gone after |\n|---|---|---|---|---|")
    print(f"| {len(idle)} | {memory / 1e6:.0f} | {watched_s:.0f} | {last - first:.2f} | {left} |")


if __name__ == "__main__":
    sys.exit(main())
