"""CPython's layouts against its own headers and line tables. NBCPU_TEST_PYTHONS names more Pythons than this one."""

import argparse
import inspect
import os
import subprocess
import sys
import types

import pytest

from nbcpu.recording.probes import code_objects
from nbcpu.recording.probes.layouts import GIL_BYTES, NEXT_THREAD
from nbcpu.recording.probes.python_stack import Python, find_python
from nbcpu.system import current_system

PYTHONS = [sys.executable, *filter(None, os.environ.get("NBCPU_TEST_PYTHONS", "").split(os.pathsep))]
WAITING = "import sysconfig; print(sysconfig.get_path('include'), flush=True); input()"
PROGRAM = """
#define Py_BUILD_CORE 1
#include <stddef.h>
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_runtime.h>
#include <internal/pycore_interp.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
"""


def expected_offsets(layout):
    minor, frame = layout.minor, "PyFrameObject" if layout.minor == 10 else "_PyInterpreterFrame"
    yield "_PyRuntimeState, interpreters.main", layout.main_interpreter
    yield f"PyInterpreterState, {'tstate_head' if minor == 10 else 'threads.head'}", layout.first_thread
    yield "PyInterpreterState, gc.collecting", layout.collecting
    yield f"{'_PyRuntimeState' if minor < 12 else 'PyInterpreterState'}, ceval.gil", layout.gil
    yield f"PyThreadState, {'frame' if minor == 10 else 'cframe' if minor < 13 else 'current_frame'}", layout.frame
    yield "PyThreadState, thread_id", layout.ident
    yield "PyThreadState, next", NEXT_THREAD
    yield f"{frame}, {'f_localsplus' if minor == 10 else 'localsplus'}", layout.first_local
    yield "PyCodeObject, co_linetable", layout.code_fields.size - 8
    if minor > 10:
        yield "PyThreadState, native_thread_id", layout.ident + 8
        yield "PyCodeObject, co_code_adaptive", layout.bytecode
    if minor > 12:
        yield "PyThreadState, state", layout.attached


@pytest.mark.live
@pytest.mark.parametrize("program", PYTHONS)
def test_the_layout_found_in_a_process_is_that_of_its_headers(program):
    with subprocess.Popen([program, "-c", WAITING], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        include, memory = child.stdout.readline().strip(), current_system("procfs").memory(child.pid)
        memory.refresh()
        with memory.kept_open() as read:
            layout = Python(read, find_python(memory), lambda frame: False, {}).layout
        child.communicate("\n")
    if not os.path.exists(f"{include}/internal/pycore_interp.h"):
        pytest.skip("this Python has no headers")
    checks = [f"offsetof({field}) == {offset}" for field, offset in expected_offsets(layout)]
    checks.append(f"sizeof(struct _gil_runtime_state) >= {GIL_BYTES}")
    source = PROGRAM + "".join(f'_Static_assert({check}, "{check}");\n' for check in checks)
    folders = [f"-I{include}{folder}" for folder in ("", "/internal", "/internal/mimalloc")]
    done = subprocess.run(
        ["cc", "-w", "-fsyntax-only", "-xc", *folders, "-"], input=source, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def codes_in(code):
    yield code
    for constant in code.co_consts:
        yield from codes_in(constant) if isinstance(constant, types.CodeType) else ()


def test_lines_are_those_that_python_finds():
    checked = 0
    for code in codes_in(compile(inspect.getsource(argparse), "argparse", "exec")):
        for start, _, line in code.co_lines():
            if line:
                if sys.version_info >= (3, 11):
                    assert code_objects._line_in_entries(code.co_linetable, code.co_firstlineno, start // 2) == line
                else:
                    assert code_objects._line_in_pairs(code.co_linetable, code.co_firstlineno, start) == line
                checked += 1
    assert checked > 1000
