"""Accelerate, with an empty library at the path that macOS has it under. It has not been run on a Mac."""

import pytest

from tests.scripts import compile_library, evaluate

pytestmark = pytest.mark.live

CODE = """
    import ctypes
    from nbcpu.api.threads import set_threads
    from nbcpu.runtimes.traits import is_sized_at_import
    def state():
        return [[pool.library, pool.threads, pool.settable] for pool in nbcpu.threads().pools], is_sized_at_import([])
    ctypes.CDLL({other!r})
    result = [state()]
    ctypes.CDLL({apple!r})
    result += [state(), set_threads(2).changes]
    os.environ["VECLIB_MAXIMUM_THREADS"] = "2"
    result.append(state())
"""


def test_its_size_is_known_from_its_variable_and_set_only_at_the_start(tmp_path):
    folder = tmp_path / "Accelerate.framework/Versions/A/Frameworks/vecLib.framework/Versions/A"
    folder.mkdir(parents=True)
    other, apple = (compile_library(place, "libBLAS.dylib", "int nothing;") for place in (tmp_path, folder))
    before, loaded, said, changed = evaluate(CODE.format(other=other, apple=apple), {"VECLIB_MAXIMUM_THREADS": "1"})
    assert before == [[], False]
    assert loaded == [[["accelerate", 1, False]], True]
    assert "Could not set accelerate: it stays at 1. Start the process with VECLIB_MAXIMUM_THREADS=2." in said
    assert changed == [[["accelerate", None, False]], True]
