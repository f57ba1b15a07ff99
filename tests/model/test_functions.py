"""The table of functions, from built call trees."""

import dataclasses
import io

import pytest

import nbcpu
from nbcpu.model.file import pack, unpack
from nbcpu.model.functions import functions_of
from nbcpu.model.merge import merge
from tests import built


def example(**changes):
    return built.with_stacks(
        built.profile(**changes),
        (0, "cell:1 walk:2 walk:2 walk:3", {"cpu_s": 2.0, "wall_s": 2.0, "samples": 20}),
        (0, "cell:2 blas.so!gemm", {"cpu_s": 1.0, "wall_s": 1.0, "samples": 10, "slice": 1}),
        (1, "cell:2 blas.so!wait", {"cpu_s": 0.5, "spin_s": 0.5, "samples": 5, "slice": 1}),
    )


def test_callees_count_in_their_callers_and_recursion_counts_once():
    rows = {row.name: (row.self_s, row.cpu_s, row.spin_s, row.wall_s, row.samples) for row in functions_of(example())}
    assert rows == {
        "walk": (2.0, 2.0, 0.0, 2.0, 20),
        "gemm": (1.0, 1.0, 0.0, 1.0, 10),
        "wait": (0.5, 0.5, 0.5, 0.0, 5),
        "cell": (0.0, 3.5, 0.5, 3.0, 35),
    }


def test_spin_is_unknown_wherever_a_thread_with_unknown_spin_ran():
    record = example()
    record = dataclasses.replace(
        record, threads=(record.threads[0], dataclasses.replace(record.threads[1], spin_s=None))
    )
    assert {row.name for row in functions_of(record) if row.spin_s is None} == {"cell", "wait"}


def test_each_host_has_its_own_rows():
    rows = functions_of(merge([example(host="a"), example(host="b")]))
    assert sorted(row.host for row in rows if row.name == "gemm") == ["a", "b"]


def test_the_stacks_survive_saving():
    assert unpack(io.BytesIO(pack(example())), "file").call_tree == example().call_tree


def test_the_public_rows_have_these_keys():
    keys = "host pid name file line library self_s cpu_s spin_s wall_s samples"
    assert list(nbcpu.Profile(example()).to_dict()["functions"][0]) == keys.split()
    pytest.importorskip("pandas")
    assert list(nbcpu.Profile(example()).to_frame("functions")) == keys.split()


def test_without_stacks_functions_are_unknown():
    assert nbcpu.Profile(built.profile()).functions is None
