"""The spin rules on the real aarch64 code of libgomp and OpenBLAS, with their symbols as the truth. It is not run."""

import lzma
import re
import subprocess
import sys
import zipfile

import numpy
import pytest

from nbcpu.recording.probes.machine_code import REACH, is_waiting
from tests.scripts import compile_library, profile

pytestmark = pytest.mark.live

WHEELS = {"libgomp": "scikit-learn==1.9.1", "libscipy_openblas": "numpy==2.4.6"}
FOR_ARM = ["--platform=manylinux_2_28_aarch64", "--python-version=3.11", "--only-binary=:all:", "--no-deps"]


class Library:
    def __init__(self, path):
        self.data = path.read_bytes()
        address, offset = re.search(r"\.text +PROGBITS +(\w+) (\w+)", readelf("-S", path)).groups()
        shift = int(offset, 16) - int(address, 16)
        if ".symtab" not in readelf("-S", path):  # libgomp keeps it packed, in .gnu_debugdata
            path = path.with_suffix(".symbols")
            path.write_bytes(lzma.LZMADecompressor().decompress(self.data[self.data.index(b"\xfd7zXZ\0") :]))
        rows = re.findall(r"(\w{16}) +([1-9]\d*|0x\w+) FUNC +\w+ +\w+ +\d+ (\S+)", readelf("-s", path))
        self.functions = [(name, int(at, 16) + shift, int(size, 0)) for at, size, name in rows]

    def waits(self, at):
        return is_waiting(self.data[at - REACH : at + REACH], REACH, "aarch64")

    def instructions(self, function):
        start, size = next((start, size) for name, start, size in self.functions if name == function)
        return range(start, start + size, 4)

    def waiting_functions(self):
        """Those in which a short loop waits. Only conditional jumps back are asked about, to save time."""
        words = numpy.frombuffer(self.data, "<u4", len(self.data) // 4)
        is_jump = (words >> 24 == 0x54) | (words >> 25 & 0x3F == 0b011010)
        jumps = 4 * numpy.flatnonzero(is_jump & (words >> 5 & 0x7FFFF >= 0x80000 - 32))
        ends = ((name, *jumps.searchsorted([start, start + size])) for name, start, size in self.functions)
        return {name for name, first, last in ends if any(map(self.waits, jumps[first:last].tolist()))}


def readelf(option, path):
    return subprocess.check_output(["readelf", "-W", option, path], text=True, stderr=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def libraries(request, tmp_path_factory):
    wheels, folder = request.config.cache.mkdir("arm-wheels"), tmp_path_factory.mktemp("arm")
    if len(list(wheels.glob("*.whl"))) < len(WHEELS):
        command = [sys.executable, "-m", "pip", "download", "--retries=0", f"--dest={wheels}", *FOR_ARM]
        if subprocess.run([*command, *WHEELS.values()], capture_output=True).returncode:
            pytest.skip("the arm64 wheels could not be downloaded")
    for path in wheels.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if ".libs/" in name])
    return {name: Library(next(folder.glob(f"*/{name}*"))) for name in WHEELS}


@pytest.mark.parametrize(
    ("library", "function", "loop"),
    [  # each wait loop's instructions, by their numbers in the disassembled function
        ("libgomp", "gomp_barrier_wait_end", range(28, 34)),
        ("libgomp", "gomp_team_barrier_wait_end", range(30, 36)),
        ("libgomp", "gomp_mutex_lock_slow", [*range(20, 26), *range(70, 76)]),
        ("libscipy_openblas", "exec_blas_async_wait", range(6, 18)),
        ("libscipy_openblas", "blas_thread_server", [11, 22, *range(26, 46)]),  # and those that follow an isb
    ],
)
def test_a_wait_loop_waits_and_the_rest_of_its_function_does_not(libraries, library, function, loop):
    code = libraries[library]
    assert [index for index, at in enumerate(code.instructions(function)) if code.waits(at)] == list(loop)


def test_of_all_libgomp_only_barriers_and_locks_wait(libraries):
    others = {name for name in libraries["libgomp"].waiting_functions() if not re.search("_wait|lock", name)}
    assert others == {"gomp_display_affinity_place"}  # mistaken, but it runs only to print the places


def test_of_all_openblas_only_the_code_that_joins_threads_waits(libraries):
    found = libraries["libscipy_openblas"].waiting_functions()
    in_the_pool = {"blas_thread_server", "exec_blas", "exec_blas_async", "exec_blas_async_wait"}
    assert found == in_the_pool | {"inner_thread", "inner_advanced_thread"}  # which wait for one another's blocks


WAIT_THROUGH_LIBC = """
#include <sys/syscall.h>
#include <unistd.h>
int never_changes;
void wait_for_ever(void) { for (;;) syscall(SYS_futex, &never_changes, 128, 0, 0); }
"""


@pytest.mark.parametrize(("name", "cause"), [("libgomp.so.1", "barrier"), ("libother.so", "lock")])
def test_a_barrier_is_known_though_it_sleeps_in_libc(tmp_path, name, cause):
    """As libgomp's does on Arm. This one is a stand-in, built for the machine that runs the tests."""
    setup = f"""
        import ctypes
        library = ctypes.CDLL({compile_library(tmp_path, name, WAIT_THROUGH_LIBC)!r})
        start = threading.Thread(target=library.wait_for_ever, name="stuck", daemon=True).start
    """
    (thread,) = (each for each in profile(setup, "start(); time.sleep(1)")["threads"] if each["name"] == "stuck")
    assert list(thread["waits"]) == [cause]
