import pytest

from nbcpu.experiments.inputs.names import cell_names


@pytest.mark.parametrize(
    ("cell", "read"),
    [
        ("y = x + 1\nz = y", "x"),
        ("x += 1", "x"),
        ("del x", "x"),
        ("for batch in loader:\n    if batch: break\n    step(batch)", "loader step"),
        ("for i in a:\n    last = i\nlast", "a last"),
        ("with Pool() as pool:\n    r = pool.map(f)\nr", "Pool f"),
        ("[f for f in files]", "files"),
        ("if c:\n    x = 1\nx", "c x"),
        ("if c:\n    x = 1\nelse:\n    x = 2\nx", "c"),
        ("try:\n    x = f()\nexcept E as e:\n    g(e)\nx", "f E g x"),
        ("def f(a):\n    return a + b\nf(1)", "b"),
        ("import os.path\nfrom m import n\nos, n", ""),
        ("from __future__ import annotations\nx", "x"),
        ("while (n := f()):\n    g(n)", "f g"),
        ("async for a in b:\n    await c(a)", "b c"),
        ("match a:\n    case 1: x = 1\nx", "a x"),
        ("o.attribute = 1", "o"),
    ],
)
def test_inputs_are_what_may_be_read_before_it_is_assigned(cell, read):
    assert set(cell_names(cell).read) == set(read.split())


def test_names_in_strings_count_only_where_they_may_be_evaluated():
    assert {"path", "x"} <= set(cell_names("get_ipython().system('ls {path} $x')").mentioned)
    assert not cell_names("print('ls {path}')").mentioned


def test_an_update_is_not_a_replacement():
    names = cell_names("a += 1\nb = 2\nfor c in d: pass\ndef f():\n    global g\n    g = e = 1")
    assert names.assigned == set("abcfg")
    assert names.replaced == set("bcfg")
