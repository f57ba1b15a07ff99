"""The program that stacks.py profiles: on each CPU, a forked worker whose three functions take 60, 30 and 10%.

It needs only the standard library. Each worker writes down its own timing, and the true CPU time of each function.
"""

import json
import multiprocessing
import os
import random
import sys
import time

from workloads import Workload, timed

STEPS = 100


def sixty(size):
    total = 0
    for number in range(6 * size):
        total = (total + number) & 255


def thirty(size):
    sum(range(7 * size))  # one native call, which is quicker


def ten(size):
    total = 0
    for number in range(size):
        total = (total + number) & 255


def yardstick():
    total = 0
    for number in range(2000):
        total = (total + number) & 255


def work(seed):
    chance, truth, stacks = random.Random(seed), dict.fromkeys(("sixty", "thirty", "ten"), 0.0), []
    if "scalene" in sys.modules:  # it reports no count of its samples
        processor = sys.modules["scalene.scalene_profiler"].ScaleneCPUProfiler
        process = processor.process_cpu_sample
        processor.process_cpu_sample = lambda *args, **kwargs: stacks.append(None) or process(*args, **kwargs)

    def step():
        size = chance.randrange(30_000, 110_000)
        for function in (sixty, thirty, ten):
            before = time.thread_time()
            function(size)
            truth[function.__name__] += time.thread_time() - before

    timing = timed(Workload(step, yardstick), STEPS)
    with open(f"worker-{seed}.truth", "w") as file:
        json.dump({"timing": timing, "truth": truth, "stacks": len(stacks)}, file)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=work, args=(seed,)) for seed in range(len(os.sched_getaffinity(0)))]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
