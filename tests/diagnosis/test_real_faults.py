"""Each kind of fault, planted in a real process: it is found alone, and its cure ends it."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.scripts import CPUS, labels, profile

PRODUCTS = (
    "import torch; a = torch.ones(900, 900); out = a @ a",
    "end = time.time() + 0.7\nwhile time.time() < end: torch.mm(a, a, out=out)",
)
LOADER = """
import torch
class Items(torch.utils.data.Dataset):
    def __len__(self): return 100
    def __getitem__(self, index): return load() or index
"""
EPOCH = "for batch in torch.utils.data.DataLoader(Items(), batch_size=2, num_workers=workers): step()"
JOBS = """
job = "import numpy, time\\na = numpy.ones((400, 400)); end = time.time() + 1.2\\nwhile time.time() < end: a @ a"
[child.wait() for child in [subprocess.Popen([sys.executable, "-c", job]) for _ in range(copies)]]
"""
THREADS = """
threads = [threading.Thread(target=work) for _ in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""
FORK = """
child = multiprocessing.get_context("fork").Process(target=lambda: a + a)
child.start(); child.join(1.2); child.kill(); child.join()
"""
DEADLOCK = """
first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
def cross(mine, yours):
    with mine:
        both.wait()
        yours.acquire(timeout=patience)
threads = [threading.Thread(target=cross, args=pair, daemon=True) for pair in ((first, second), (second, first))]
[thread.start() for thread in threads], threads[0].join(1.3)
"""

# name: the finding, the setup, the block, the fault's environment, then the cure as code and as environment
FAULTS = {
    "spin beside python": (
        "spin-wait",
        "import torch; a = torch.ones(200_000)",
        "for _ in range(400):\n    a.add_(1)\n    sum(range(200_000))",
        {},
        "torch.set_num_threads(1)",
        {},
    ),
    "huge pool": (
        "high-sys/scheduling",
        "import torch; torch.set_num_threads(48); a = torch.ones(100_000)",
        "for _ in range(4000): a.add_(1)",
        {},
        "torch.set_num_threads(1)",
        {},
    ),
    "fresh buffers": (
        "high-sys/page-faults",
        "import numpy; a = numpy.ones(8_000_000); out = None",
        "for _ in range(60): numpy.negative(a, out=out)",
        {"NUMPY_MADVISE_HUGEPAGE": "0"},
        "out = a.copy()",
        {},
    ),
    "reads": (
        "high-sys/io",
        "file = open('/dev/urandom', 'rb', 0); times = 6000",
        "for _ in range(times): file.read(65536)",
        {},
        "times = 1",
        {},
    ),
    "three jobs": ("oversubscription", "copies = 3", JOBS, {}, "copies = 2", {"OMP_NUM_THREADS": "1"}),
    "inherited pin": (
        "affinity-narrowed",
        LOADER + "load, step, workers = lambda: burn(0.01), int, 2",
        EPOCH,
        {"OMP_PROC_BIND": "close"},
        "",
        {},
    ),
    "pinned by a call": (
        "affinity-narrowed",
        f"{PRODUCTS[0]}\n"
        "def pin(cpus): [os.sched_setaffinity(int(t), cpus) for t in os.listdir('/proc/self/task')]\n"
        f"nbcpu.threads(); pin({CPUS[:1]})",
        PRODUCTS[1],
        {},
        f"pin({CPUS})",
        {},
    ),
    "pool of one": ("single-core/pool-size", *PRODUCTS, {"OMP_NUM_THREADS": "1"}, "", {}),
    "slow items": (
        "loader-starved",
        LOADER + "load, step, workers = lambda: burn(0.008), int, 1",
        EPOCH,
        {},
        "load, step = int, lambda: burn(0.015)",
        {},
    ),
    "slow storage": (
        "loader-starved",
        LOADER + "load, step, workers = lambda: time.sleep(0.01), lambda: burn(0.008), 1",
        EPOCH,
        {},
        "workers = 4",
        {},
    ),
    "late variable": (
        "setting-ignored",
        f"{PRODUCTS[0]}; os.environ['OMP_NUM_THREADS'] = '1'",
        PRODUCTS[1],
        {},
        "",
        {"OMP_NUM_THREADS": "1"},
    ),
    "python threads": (
        "gil-bound",
        "import zlib; work = lambda: burn(0.4); data = os.urandom(20_000_000)",
        THREADS,
        {},
        "work = lambda: zlib.compress(data)",
        {},
    ),
    "fork after openmp": (
        "stalled",
        "import multiprocessing, torch; a = torch.ones(999_999); a + a",
        FORK,
        {},
        "torch.set_num_threads(1)",
        {},
    ),
    "deadlock": ("stalled", "patience = -1", DEADLOCK, {}, "patience = 1.2", {}),
}
HEALTHY = {
    "a timed wait": ("", "threading.Event().wait(1)"),
    "a thread that sleeps": (
        "from concurrent.futures import ThreadPoolExecutor as Pool; pool = Pool(3)",
        "pool.submit(time.sleep, 1).result()",
    ),
    "a child that sleeps": ("", "subprocess.run(['sleep', '1'])"),
    "a process for each core": (
        "import multiprocessing",
        "with multiprocessing.get_context('fork').Pool(2) as pool: pool.map(burn, [0.05] * 24)",
    ),
    "threads one after another": (
        "",
        "for _ in range(3):\n    (t := threading.Thread(target=burn, args=(0.25,))).start(); t.join()",
    ),
    "an import": ("", "import torch"),
    "one product": ("import numpy; a = numpy.ones((500, 500))", "a @ a"),
    "tiny operations on one thread": (
        "import torch; torch.set_num_threads(1); a = torch.ones(8)",
        "for _ in range(200_000): a + a",
    ),
    "training": (
        "import torch; from torch import nn; x = torch.ones(512, 1024)\n"
        "model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))\n"
        "optimizer = torch.optim.Adam(model.parameters())",
        "for _ in range(60):\n    optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()",
    ),
}
both_sources = pytest.mark.parametrize("source", ["perf", "procfs"])


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_alone_with_and_without_perf_and_ends_with_its_cure(name):
    expected, setup, block, env, cure, cured_env = FAULTS[name]
    for source in ("perf", "procfs"):
        assert labels(profile(setup, block, env | {"NBCPU_SOURCES": source})) == [expected], source
    assert expected not in labels(profile(f"{setup}\n{cure}", block, cured_env))


@both_sources
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_code_raises_no_alarm(name, source):
    assert labels(profile(*HEALTHY[name], {"NBCPU_SOURCES": source})) == []


@both_sources
@pytest.mark.parametrize(
    ("block", "cause"),
    [("for i in range(15_000_000): x = i & 7", "python"), ("for _ in range(8): numpy.sin(a, out=a)", "serial")],
)
def test_one_core_at_work_is_explained(block, cause, source):
    result = profile(
        "import numpy; a = numpy.ones(10_000_000)", block, {"NBCPU_SOURCES": source, "OMP_NUM_THREADS": "1"}
    )
    assert (labels(result), labels(result, "note")) == ([], [f"single-core/{cause}"])


@pytest.mark.parametrize(
    ("wake", "burn"), [("a.add_(1)", "time.sleep(0.01)"), ("torch.rand(99_999) < 0.5", "sum(range(150_000))")]
)
def test_spin_names_the_line_that_woke_the_pool_and_the_line_that_it_burnt_in(wake, burn):
    block = f"end = time.time() + 1.5\nwhile time.time() < end:\n    {wake}\n    {burn}"
    evidence = profile("import torch; a = torch.ones(8_000_000)", block)["findings"][0]["evidence"]
    assert evidence["burnt_line"] == evidence["woke_line"] + 1


def test_two_runtimes_that_take_turns_are_the_root_cause():
    setup = "import sklearn.cluster, torch, numpy; a = torch.ones(400_000); x = numpy.random.rand(3000, 8)"
    setup += "\nmodel = sklearn.cluster.KMeans(4).fit(x)"
    block = "end = time.time() + 1\nwhile time.time() < end: a.add_(1); model.predict(x)"
    assert "duplicate-runtime" in labels(result := profile(setup, block)) + labels(result, "note")
    assert len(labels(result)) == 1


def test_other_peoples_processes():
    with contextlib.ExitStack() as stack:
        for cpu in CPUS:
            neighbour = stack.enter_context(
                subprocess.Popen(["taskset", "-c", str(cpu), sys.executable, "-c", "while 1: pass"])
            )
            stack.callback(neighbour.kill)
        assert labels(profile(*PRODUCTS)) == ["busy-machine"]


def test_a_real_quota():
    root = Path("/sys/fs/cgroup")
    first_version = (root / "cpu/cpu.cfs_quota_us").exists()
    group = (root / "cpu" if first_version else root) / f"nbcpu-test-{os.getpid()}"
    enter = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(group)]
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(subprocess.run, ["sh", "-c", 'until rmdir "$0"; do sleep 0.1; done', group], timeout=20)
            (group / ("cpu.cfs_quota_us" if first_version else "cpu.max")).write_text("100000")
        except OSError as error:
            pytest.skip(f"cannot make a cgroup: {error.strerror}")
        result = profile(*PRODUCTS, prefix=enter)
        assert (labels(result), result["findings"][0]["fix"]["settings"]["threads"]) == (["cpu-quota"], 1)
        assert labels(profile(*PRODUCTS, {"OMP_NUM_THREADS": "1"}, enter)) == []
