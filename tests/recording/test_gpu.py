"""With a stand-in for NVML and for the driver: these show the plumbing, not how a real GPU behaves."""

import pytest

from tests.scripts import compile_library, labels, profile

pytestmark = pytest.mark.cpu

DRIVER = """
#include <time.h>
void synchronise(int rounds) {
    for (volatile int i = 0; i < rounds; i++) {
        struct timespec now;
        clock_gettime(1, &now);
        for (volatile int turn = 0; turn < 100; turn++) {}
    }
}
"""
NVML = """
import os, types
class NVMLError(Exception): pass
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 1
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetName(handle): return "Stand-in"
def nvmlDeviceGetComputeRunningProcesses(handle): raise NVMLError
def nvmlDeviceGetUtilizationRates(handle): return types.SimpleNamespace(gpu=int(os.environ["GPU_PERCENT"]))
"""


@pytest.fixture
def run(tmp_path, perf):
    (tmp_path / "pynvml.py").write_text(NVML)
    setup = f"import ctypes; cuda = ctypes.CDLL({compile_library(tmp_path, 'libcuda.so.1', DRIVER)!r})"
    return lambda block, percent: profile(setup, block, {"PYTHONPATH": str(tmp_path), "GPU_PERCENT": str(percent)})


def test_waiting_for_a_busy_gpu_is_not_work(run):
    result = run("end = time.time() + 0.8\nwhile time.time() < end: cuda.synchronise(100_000)", 100)
    assert result["summary"]["gpu_wait_s"] > 0.7 * result["summary"]["cpu_s"]
    assert (labels(result), labels(result, "note")) == ([], ["single-core/gpu"])


def test_beside_an_idle_gpu_the_cpu_is_the_limit(run):
    result = run("cuda.synchronise(800_000); burn(0.6)", 20)
    assert result["gpus"][0]["busy_s"] == pytest.approx(0.2 * result["summary"]["wall_s"], rel=0.1)
    assert "the CPU side is the limit" in result["findings"][0]["message"]


def test_a_neighbours_busy_gpu_is_not_our_limit(run):
    assert labels(run("burn(0.6)", 100), "note") == ["single-core/python"]
