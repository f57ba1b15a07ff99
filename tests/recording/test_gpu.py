"""The real pynvml over stand-ins for NVML and the driver: these show the plumbing, not how a real GPU behaves."""

import pytest

from tests.scripts import compile_library, labels, profile, profiles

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
NVML = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7 };
static struct { char kind[16]; unsigned percent, pid; } gpus[8];
#define GPU gpus[handle - 1]
#define IS(word) !strcmp(GPU.kind, word)
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    FILE *file = fopen(getenv("GPUS"), "r");
    long handle = 1;
    while (fscanf(file, "%s %u %u", GPU.kind, &GPU.percent, &GPU.pid) == 3) handle++;
    *count = handle - 1;
    return fclose(file);
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *found) {
    long handle = *found = index + 1;
    return IS("refused") ? NO_PERMISSION : 0;
}
int nvmlDeviceGetName(long handle, char *name) { strcpy(name, "Stand-in"); return 0; }
int nvmlDeviceGetUUID(long handle, char *uuid) { sprintf(uuid, "GPU-%ldf37", handle - 1); return 0; }
int nvmlDeviceGetMigMode(long handle, unsigned *now, unsigned *next) {
    return (*now = *next = IS("mig")) ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) {
    *rates = GPU.percent;
    return IS("mig") ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, unsigned *first_pid) {
    if (IS("mig")) return NO_PERMISSION;
    *count = GPU.pid != 0;
    if (first_pid) *first_pid = GPU.pid;
    return *count && !first_pid ? INSUFFICIENT_SIZE : 0;
}
"""
SETUP = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")

def machine(visible, *gpus):
    "Each GPU is its kind, how busy it is, and the process that it lists."
    with open(os.environ["GPUS"], "w") as file:
        print(*gpus, file=file)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    pytest.importorskip("pynvml")
    folder = tmp_path_factory.mktemp("driver")
    compile_library(folder, "libcuda.so.1", DRIVER)
    compile_library(folder, "libnvidia-ml.so.1", NVML)
    return {"LD_LIBRARY_PATH": str(folder), "GPUS": str(folder / "gpus")}


@pytest.fixture
def run(env, perf):
    return lambda block, percent: profile(f"{SETUP}machine(None, 'whole {percent} 0')", block, env)


@pytest.mark.cpu
def test_waiting_for_a_busy_gpu_is_not_work(run):
    result = run("end = time.time() + 0.8\nwhile time.time() < end: cuda.synchronise(100_000)", 100)
    assert result["summary"]["gpu_wait_s"] > 0.7 * result["summary"]["cpu_s"]
    assert (labels(result), labels(result, "note")) == ([], ["single-core/gpu"])


@pytest.mark.cpu
def test_beside_an_idle_gpu_the_cpu_is_the_limit(run):
    result = run("cuda.synchronise(800_000); burn(0.6)", 20)
    assert result["gpus"][0]["busy_s"] == pytest.approx(0.2 * result["summary"]["wall_s"], rel=0.1)
    assert "the CPU side is the limit" in result["findings"][0]["message"]


@pytest.mark.cpu
def test_a_neighbours_busy_gpu_is_not_our_limit(run):
    assert labels(run("burn(0.6)", 100), "note") == ["single-core/python"]


@pytest.mark.live
def test_which_gpus_are_ours(env):
    two = "'whole 100 1', 'whole 10 1'"
    cases = {  # each GPU that is listed with whether it is ours, and those that a notice calls unknown
        f"None, {two}": ({0: None, 1: None}, None),
        f"'1', {two}": ({0: False, 1: None}, None),
        f"'GPU-0f', {two}": ({0: None, 1: False}, None),
        f"'', {two}": ({0: False, 1: False}, None),
        "'1', f'whole 100 {os.getpid()}', 'whole 10 1'": ({0: True, 1: False}, None),  # it was set too late
        f"'0', 'refused 0 0', {two}": ({1: None, 2: False}, None),
        "None, 'refused 0 0'": ({}, "any GPU"),
        "'MIG-c6d4', 'whole 100 1', 'mig 0 0'": ({0: False}, "GPU 1 (split by MIG)"),
        "'GPU-0f', 'whole 100 1', 'mig 0 0'": ({0: None}, None),
    }
    results = profiles(SETUP, [(f"machine({case})\n---\nburn(0.05)", None) for case in cases], env)
    for (case, (ours, unread)), result in zip(cases.items(), results, strict=True):
        assert {gpu["index"]: gpu["ours"] for gpu in result["gpus"]} == ours, case
        notices = [notice for notice in result["notices"] if "GPU" in notice]
        assert [unread in notice for notice in notices] == ([True] if unread else []), case


@pytest.mark.live
def test_a_child_s_own_variable_counts_and_not_that_of_a_parent_without_cuda(env):
    with open(env["GPUS"], "w") as file:
        file.write("whole 100 1 whole 10 1")
    child = "import ctypes, time; ctypes.CDLL('libcuda.so.1'); [sum(range(10**5)) for _ in range(300)]; time.sleep(0.5)"
    block = f"subprocess.run(['env', 'CUDA_VISIBLE_DEVICES=1', sys.executable, '-c', {child!r}])"
    assert [gpu["ours"] for gpu in profile("", block, env)["gpus"]] == [False, None]
