import ctypes
import os
import shutil

import pytest

from nbcpu.system.linux.memory import AddressSpace
from nbcpu.system.linux.symbols import readable
from tests.scripts import compile_library

SOURCE = """
int first(int x) { return x * 3 + 1; }
static __attribute__((noinline)) int hidden(int x) { return x * 5 + %d; }
void *where(void) { return hidden; }
void long_one(void) { __asm__ volatile(".skip 150000, %d"); }
"""


def names_in(path, replacement=None):
    library, memory = ctypes.CDLL(path), AddressSpace(os.getpid())
    library.where.restype = ctypes.c_size_t
    first, long_one = (ctypes.cast(function, ctypes.c_void_p).value for function in (library.first, library.long_one))
    if replacement:
        shutil.move(replacement, path)
    memory.refresh()
    return [memory.function_at(memory.code_at(at), at) for at in (first + 1, library.where() + 1, long_one + 149_000)]


@pytest.mark.parametrize(("flags", "hidden"), [((), "hidden"), (("-s",), None)])
def test_a_function_is_named_only_by_a_symbol_that_covers_it(tmp_path, flags, hidden):
    assert names_in(compile_library(tmp_path, "liba.so", SOURCE % (2, 0x90), *flags)) == ["first", hidden, "long_one"]


def test_a_library_that_was_replaced_on_disk_lends_no_names(tmp_path):
    old, new = (compile_library(tmp_path, f"lib{byte}.so", SOURCE % (2, byte)) for byte in (0x90, 0xCC))
    assert names_in(old, new) == [None] * 3


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        (b"dgemm_kernel_HASWELL", "dgemm_kernel_HASWELL"),
        (b"inner.constprop.0", "inner"),
        (b"_ZN2at6native3addERKNS_6TensorEi", "at::native::add"),
        (b"_ZN2at12_GLOBAL__N_14loopIfEEvPT_.cold", "at::loop"),
        (b"_ZNKSt4lessIiEclERKiS2_", "std::less::operator"),
        (b"_ZZN2at4sortEvENKUlvE_clEv", "at::sort"),
        (b"_ZN5rayon4join17h0123456789abcdefE", "rayon::join"),
    ],
)
def test_names_lose_their_types_and_suffixes(symbol, name):
    assert readable(symbol) == name
