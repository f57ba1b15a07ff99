"""The text of the user's lines, as a profile keeps it."""

import linecache

import pytest

from nbcpu.model.call_tree import CELL, Call, Code, StackTime, call_tree
from nbcpu.recording.source import with_source
from tests import built

SOURCE = """\
password = "kept out"
def serve():
    while first:
        step()
# a remark
        while second: ask()

        rest()
    if done:
        finish()
"""


def excerpts(file, line, is_users=True):
    tree = call_tree([StackTime(0, (Call(Code("serve", str(file), 2, is_users=is_users), line),), cpu_s=1.0)], 0.1)
    return [excerpt.lines for excerpt in with_source(built.profile(bins=10, call_tree=tree)).excerpts]


@pytest.mark.parametrize(("line", "first", "last"), [(3, 3, 8), (4, 3, 8), (6, 6, 7), (8, 3, 8), (10, 10, 10)])
def test_a_line_comes_with_its_innermost_loop_and_nothing_else(tmp_path, line, first, last):
    (file := tmp_path / "server.py").write_text(SOURCE)
    assert excerpts(file, line) == [range(first, last + 1)]


def test_a_long_loop_gives_only_the_line(tmp_path):
    (file := tmp_path / "long.py").write_text("while True:\n" + "    step()\n" * 50)
    assert excerpts(file, 2) + excerpts(file, 51) == [range(2, 3), range(51, 52)]


def test_libraries_and_what_cannot_be_found_give_nothing(tmp_path):
    (file := tmp_path / "server.py").write_text(SOURCE)
    assert excerpts(file, 4, is_users=False) == excerpts(file, 99) == excerpts(file, 0) == []
    assert excerpts(tmp_path, 1) == excerpts("<string>", 1) == excerpts("queue.py", 1) == []


def test_a_function_that_was_sent_by_value_is_found_in_its_newest_cell(monkeypatch):
    cells = ["def fit():\n", "    old()\n"], ["def fit():\n", "    new()\n"], ["def fitter():\n", "    other()\n"]
    for number, lines in enumerate(cells):
        monkeypatch.setitem(linecache.cache, f"<ipython-input-{number}-ab>", (0, None, lines, ""))
    tree = call_tree([StackTime(0, (Call(Code("fit", CELL, 1, is_users=True), 2),), cpu_s=1.0)], 0.1)
    assert [each.text for each in with_source(built.profile(bins=10, call_tree=tree)).excerpts] == ["    new()"]
