import platform
import random
import struct

import pytest

from nbcpu.recording.spin import calls_directly, is_waiting
from tests.scripts import compile_library, labels, library, profile

STEP_AND_SLEEP = "for _ in range(80):\n    step()\n    time.sleep(0.01)"
TORCH_STEP = "import torch; a = torch.ones(1_000_000); step = lambda: a.add_(1); step()"
NUMPY_STEP = "import numpy; a = numpy.ones((300, 300)); step = lambda: a @ a; step()"
PASSIVE = {"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0", "OPENBLAS_THREAD_TIMEOUT": "4"}
POOL = """
#include <pthread.h>
#include <sched.h>
static volatile int job; static volatile double sink; static pthread_t thread;
static void *serve(void *unused) {
    for (;;) {
        while (!job) { WAIT; }
        if (job < 0) return 0;
        double sum = 1; for (int i = 0; i < job; i++) sum = sum * 1.0000001 + 1e-9;
        sink = sum; job = 0;
    }
}
void start(void) { pthread_create(&thread, 0, serve, 0); }
void submit(int size) { job = size; }
"""


@pytest.mark.parametrize("source", ["perf", "procfs"])
@pytest.mark.parametrize("runtime", ["gnu", "iomp5", "omp", "openblas"])
def test_spin_is_what_the_passive_policy_saves(runtime, source, request):
    if source == "perf":
        request.getfixturevalue("perf")
    env = {"NBCPU_SOURCES": source} | ({"LD_PRELOAD": library(runtime)} if "omp" in runtime else {})
    setup = NUMPY_STEP if runtime == "openblas" else TORCH_STEP
    spinning, passive = (profile(setup, STEP_AND_SLEEP, env | more) for more in ({}, PASSIVE))
    # Intel's and LLVM's loops call sched_yield, which is system time and so not spin_s.
    saved = spinning["summary"]["user_s"] - passive["summary"]["user_s"]
    assert spinning["summary"]["spin_s"] == pytest.approx(saved, rel=0.15)
    assert spinning["summary"]["spin_method"] == ("measured" if source == "perf" else "estimated")
    assert (labels(spinning), labels(passive)) == (["spin-wait"], [])
    cure = {"gnu": "OMP_WAIT_POLICY", "openblas": "OPENBLAS_THREAD_TIMEOUT"}.get(runtime, "KMP_BLOCKTIME")
    assert cure in spinning["findings"][0]["fix"]["text"]


@pytest.mark.parametrize("source", ["perf", "procfs"])
@pytest.mark.parametrize("module", ["torch", "numpy"])
def test_a_large_product_is_work(module, source):
    setup = f"import {module} as m; a = m.ones((1600, 1600), dtype=m.float64); out = a @ a"
    result = profile(setup, "for _ in range(10): m.matmul(a, a, out=out)", {"NBCPU_SOURCES": source})
    # Where one core is the slower, as under a hypervisor, the other really does wait for it.
    assert result["summary"]["spin_s"] < 0.2 * result["summary"]["cpu_s"]
    assert labels(result) == []


@pytest.mark.parametrize("module", ["torch", "numpy"])
def test_a_product_on_one_thread_has_no_spin(module, perf):
    setup = f"import {module} as m; a = m.ones((1600, 1600), dtype=m.float64); out = a @ a"
    summary = profile(setup, "for _ in range(4): m.matmul(a, a, out=out)", {"OMP_NUM_THREADS": "1"})["summary"]
    assert summary["spin_s"] < 0.02 * summary["cpu_s"]


@pytest.mark.parametrize("wait", ["HINT", "", "sched_yield()"])
def test_a_pool_that_we_have_never_met(wait, tmp_path, perf):
    hint = '__asm__ volatile("%s")' % ("pause" if platform.machine() == "x86_64" else "yield")
    path = compile_library(tmp_path, "libnovel.so", POOL.replace("WAIT", wait.replace("HINT", hint)), "-s")
    setup = f"import ctypes; pool = ctypes.CDLL({path!r}); pool.start()"
    idle = profile(setup, "for _ in range(10):\n    pool.submit(1000); time.sleep(0.06)")
    worker = next(thread for thread in idle["threads"] if thread["owner"] == "libnovel")
    assert worker["spin_s"] > (0.5 if "yield" in wait else 0.9) * worker["user_s"]
    assert labels(idle) == ["spin-wait"]
    working = profile(setup, "pool.submit(2_000_000_000); time.sleep(0.6)")
    assert working["summary"]["spin_s"] < 0.05 * working["summary"]["cpu_s"]
    assert (working["libraries"][0]["name"], labels(working)) == ("libnovel", [])


def x86(text, at):
    filler = b"\x48\x01\xc8" * 50
    return is_waiting(filler + bytes.fromhex(text) + filler, len(filler) + at, "x86_64")


@pytest.mark.parametrize(
    ("code", "at", "waits"),
    [
        ("f390 498b00 4839f8 76f6", 5, True),  # pause; load; compare; jump back
        ("9090909090909090 488b0e 4885c9 75f0", 8, True),  # a run of nop in a loop
        ("8b07 85c0 74fa", 2, True),  # while (!*flag);
        ("488b00 4885c0 75f8", 3, False),  # walking a list
        ("8b07 4883c704 85c0 75f6", 2, False),  # searching an array
        ("90909090 4801c8 48ffca 75f8", 4, False),  # padding before a loop
        ("4801c8 48ffca 75f8 c3 90909090", 0, False),  # padding after it
        ("b8f3900000 4801c8", 5, False),  # the bytes of pause inside a constant
        ("f390 4801c8 48ffca 75f8 ebf4", 5, False),  # work inside a loop that also waits
    ],
)
def test_x86_code(code, at, waits):
    assert x86(code, at) is waits


@pytest.mark.parametrize(
    ("words", "at", "waits"),
    [
        ([0xD503203F, 0xB9400001, 0x34FFFFC1], 2, True),  # yield; ldr w1, [x0]; cbz back
        ([0xD5033FDF, 0xB9400001, 0x34FFFFC1], 1, True),  # isb
        ([0xB9400001, 0x6B02003F, 0x54000081, 0x91000463, 0xEB04007F, 0x54FFFF61], 3, True),  # libgomp's counted poll
        ([0xF9400000, 0xB5FFFFE0], 0, False),  # ldr x0, [x0]; cbnz: walking a list
        ([0xB8404401, 0x0B010042, 0xEB03001F, 0x54FFFFA1], 1, False),  # summing an array
        ([0xD2800F88, 0xD4000001, 0xD65F03C0], 2, True),  # sched_yield
    ],
)
def test_arm_code(words, at, waits):
    filler = [0x8B010000] * 32
    code = struct.pack(f"<{len(words) + 64}I", *filler, *words, *filler)
    assert is_waiting(code, 4 * (32 + at), "aarch64") is waits


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_chance_bytes_are_almost_never_waiting(architecture):
    generator = random.Random(1)
    assert sum(is_waiting(generator.randbytes(256), 128, architecture) for _ in range(5000)) <= 10


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_code_that_could_not_be_read_is_work(architecture):
    assert not is_waiting(b"", 128, architecture)


def test_direct_and_indirect_calls():
    assert calls_directly(bytes.fromhex("4c89f7e8882a0000"), "x86_64") is True
    assert calls_directly(bytes.fromhex("00004c89e741ffd5"), "x86_64") is False
    assert calls_directly(bytes(8), "x86_64") is None
    assert calls_directly(struct.pack("<II", 0, 0x94000010), "aarch64") is True
    assert calls_directly(struct.pack("<II", 0, 0xD63F0260), "aarch64") is False
