"""How often a comparison of two single runs is wrong, as a Markdown table.

python benchmarks/comparing.py
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

import numpy

import nbcpu

RUNS = 6
MATRIX = numpy.random.default_rng(0).random((400, 400))


def python() -> None:
    total = 0
    for number in range(100_000):
        total += number * number


def product() -> None:
    MATRIX @ MATRIX @ MATRIX


def python_and_sleep() -> None:
    python()
    time.sleep(0.005)


def steady(step: Callable[[], None]) -> None:
    for _ in range(60):
        step()


def varied(step: Callable[[], None], steps: int) -> None:
    for _ in range(steps):
        step()


def recorded(step: Callable[[], None], steps: int) -> nbcpu.Profile:
    with nbcpu.profile() as profile:
        steady(step)
        varied(step, steps)
    return profile


def is_changed(before: nbcpu.Profile, after: nbcpu.Profile) -> tuple[bool, bool]:
    """By the totals, and by the function that was varied."""
    result = nbcpu.compare(before, after)
    totals = result.summary.wall_s.within_noise and result.summary.cpu_s.within_noise
    return not totals, any(row.name == "varied" and not row.within_noise for row in result.functions or ())


def main() -> None:
    print("| work | run, s | unchanged: totals | function | one function doubled: totals | function |")
    print("|---|---:|---:|---:|---:|---:|")
    for step in (python, product, python_and_sleep):
        recorded(step, 0)
        same, more = zip(*((recorded(step, 60), recorded(step, 120)) for _ in range(RUNS)), strict=True)
        cells = []
        for pairs in (itertools.combinations(same, 2), itertools.product(same, more)):
            answers = [is_changed(*pair) for pair in pairs]
            cells += [f"{sum(column)} of {len(answers)}" for column in zip(*answers, strict=True)]
        print(f"| {step.__name__.replace('_', ' ')} | {same[0].summary.wall_s:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
