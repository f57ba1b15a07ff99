import ctypes
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbcpu.system.linux.elf import symbols
from nbcpu.system.linux.symbols import SymbolTable
from tests.scripts import compile_library

SOURCE = "static volatile int kept_one = 11, kept_two = 22, odd = 3; int sum() { return kept_one + kept_two + odd; }"


def test_variables_that_are_not_exported_are_found(tmp_path):
    path = compile_library(tmp_path, "libkept.so", SOURCE)
    base = ctypes.c_size_t.from_address(ctypes.CDLL(path)._handle).value
    values = {name: ctypes.c_int.from_address(base + offset).value for name, offset in symbols(path, "kept_").items()}
    assert values == {"kept_one": 11, "kept_two": 22}


def test_a_stripped_missing_or_empty_file_has_none(tmp_path):
    (tmp_path / "empty").touch()
    paths = compile_library(tmp_path, "libbare.so", SOURCE, "-s"), tmp_path / "missing", tmp_path / "empty"
    assert [symbols(str(path), "kept_") for path in paths] == [{}] * 3


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.integers(-2000, 63), st.integers(0, 255)), st.integers(0, 40_000))
def test_a_damaged_file_raises_nothing(tmp_path, changes, length):
    whole = tmp_path / "libkept.so"
    data = bytearray(Path(whole if whole.exists() else compile_library(tmp_path, whole.name, SOURCE)).read_bytes())
    for position, value in changes.items():  # the header, and the sections' headers at the end
        data[position] = value
    (tmp_path / "damaged").write_bytes(data[:length])
    assert all(name.startswith("kept_") for name in symbols.__wrapped__(str(tmp_path / "damaged"), "kept_"))
    assert isinstance(SymbolTable(str(tmp_path / "damaged")).function_at(0x1110), str | None)
