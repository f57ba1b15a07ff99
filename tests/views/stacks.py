"""Built profiles with call trees: a small one whose times are known, and large random ones."""

import dataclasses
import random
from array import array

from nbcpu.model.call_tree import ROOT, Call, CallTree, Code, StackTime, call_tree
from nbcpu.model.merge import merge
from nbcpu.model.timeline import CoreTrack, Series, ThreadTrack
from tests import built

STEP = "<cell>:2 train:5 torch/nn/module.py/_call_impl:9 torch/nn/module.py/dispatch:4 torch/nn/linear.py/forward:7"


def training(load_s=0.3, step_s=0.2, **changes):
    """One second: `load` and a sleep in the first half, and in the second `train`, with a worker that also spins."""

    def spread(thread, text, slices, **sums):
        each = {name: value / len(slices) for name, value in sums.items()}
        return [(thread, text, each | {"slice": at, "samples": 40}) for at in slices]

    return built.with_stacks(
        built.profile(**{"spinning": False} | changes),
        *spread(0, "<cell>:1 load:3", range(5), cpu_s=load_s, wall_s=load_s),
        *spread(0, "<cell>:1 rest:4", range(5), wall_s=0.2),
        *spread(0, f"{STEP} libmkl.so!sgemm", range(5, 10), cpu_s=step_s, wall_s=step_s),
        *spread(1, f"{STEP} libmkl.so!sgemm", range(5, 10), cpu_s=step_s),
        *spread(1, f"{STEP} libgomp.so!barrier", range(5, 10), cpu_s=0.1, spin_s=0.1),
    )


def with_calls(record, *stacks, samples=1000):
    """Each stack is its CPU time and then its codes."""
    times = (StackTime(0, tuple(map(Call, codes)), 0, cpu_s, 0.0, cpu_s, samples) for cpu_s, *codes in stacks)
    return dataclasses.replace(record, call_tree=call_tree(times, 1.0))


def with_names(record, text):
    return with_calls(record, (1.0, Code(text, text, 1, is_users=True), Code(text, library=text)))


def with_random_stacks(record, nodes, rows, seed=0):
    """The same program whatever the seed, with a few hot stacks and a long tail of rare ones."""
    shape, rng, slices = random.Random(0), random.Random(seed), 256
    codes = [Code(f"function_{n}", f"/site-packages/lib/m{n % 97}.py", n, is_users=n % 20 == 0) for n in range(1500)]
    parents = [ROOT] + [shape.randrange(n // 3, n) for n in range(1, nodes)]
    cpu_s = [rng.expovariate(rows / record.summary.cpu_s) for _ in range(rows)]
    tree = CallTree(
        record.summary.wall_s / slices,
        tuple(codes),
        array("i", parents),
        array("i", (shape.randrange(len(codes)) for _ in parents)),
        array("i", [7] * nodes),
        array("i", (rng.randrange(len(record.threads)) for _ in cpu_s)),
        array("i", (nodes - 1 - int(nodes * rng.random() ** 6) for _ in cpu_s)),
        array("i", (rng.randrange(slices) for _ in cpu_s)),
        array("f", cpu_s),
        array("f", (each * rng.random() / 4 for each in cpu_s)),
        array("f", (each * (1 + rng.random()) for each in cpu_s)),
        array("i", [3] * rows),
        array("f", [0] * rows),
        array("f", [0] * rows),
    )
    return dataclasses.replace(record, call_tree=tree)


def cluster(host, count, noisy=False):
    """Copies of one host under other names, each starting a little later.

    With `noisy` each has its own random load, which holds for a hundredth of the run: the worst case for packing.
    """
    rng, line, parts = random.Random(0), host.timeline, []
    levels = [array("f", [n / 50 * line.step_s]) * (line.length // 100 + 1) for n in range(50)]

    def noise(most):
        return Series(0, array("f", b"".join(rng.choices(levels[:most], k=100)))[: line.length])

    for n in range(count):
        if noisy:
            cores = tuple(CoreTrack(track.cpu, noise(30), noise(20)) for track in line.cores)
            threads = tuple(ThreadTrack(track.thread, noise(50), noise(25)) for track in line.threads)
            host = dataclasses.replace(host, timeline=dataclasses.replace(line, cores=cores, threads=threads))
        machine = dataclasses.replace(host.machine, host=f"node{n:02}")
        parts.append(dataclasses.replace(host, machine=machine, started_at=host.started_at + n / 1000, findings=()))
    return merge(parts)
