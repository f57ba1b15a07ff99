"""What the write guard costs a trial: the same cell with the guard and under --allow-writes, in pairs.

python benchmarks/guard.py [--pairs N]
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile

from nbcpu.experiments.search.statistics import estimate
from nbcpu.experiments.trials.runner import TrialRunner
from nbcpu.experiments.trials.state import StartMode
from nbcpu.experiments.workloads import CellWorkload
from nbcpu.model.settings import Settings

# Each cell, and how many times the usual number of pairs it gets: a difference of 1% needs many.
CELLS = {
    "computes, and writes nothing": ("sum(n * n for n in range(200_000))", 20),
    "does nothing but open and read files": ("for _ in range(1000):\n    open('old', 'rb').read()", 10),
    "writes 1,000 files of 4 kB": ("for n in range(1000):\n    open(f'new/{n}', 'wb').write(bytes(4096))", 1),
}


def wall_s(runner):
    shutil.rmtree("new", ignore_errors=True)
    os.mkdir("new")
    with runner.session(None):
        runner.get_ready(jobs=1)
        with runner.trial(Settings(), StartMode()) as running:
            running.load(None)
            (report,) = running.run(None)
            runner.raise_for(running, [report])
    return report.end_s - report.start_s


def compare(cell, pairs):
    """Servers differ by a few percent, with their layout in memory, so they are replaced now and then."""
    guarded, free = (TrialRunner(CellWorkload(cell, cell, {}, 0), allow_writes=flag) for flag in (False, True))
    times = {guarded: [], free: []}
    with contextlib.closing(guarded), contextlib.closing(free):
        for pair in range(pairs):
            for runner in (guarded, free) if pair % 2 else (free, guarded):
                if pair % 20 == 0:
                    runner.stop_servers()
                times[runner].append(wall_s(runner))
    ratio = estimate([one / other for one, other in zip(times[guarded], times[free], strict=True)])
    return estimate(times[free]).value, estimate(times[guarded]).value, ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=20)
    pairs = parser.parse_args().pairs
    print("| a cell that | unguarded, ms | guarded, ms | median ratio (95% interval) | pairs |")
    print("|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        with open("old", "wb") as file:
            file.write(bytes(4096))
        for name, (cell, times) in CELLS.items():
            free_s, guarded_s, ratio = compare(cell, times * pairs)
            spread = f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"
            print(f"| {name} | {1000 * free_s:.1f} | {1000 * guarded_s:.1f} | {spread} | {times * pairs} |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
