import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbcpu.experiments.request import TuneRequest, parse_request
from nbcpu.model.errors import BadValueError


def test_values_are_read_as_people_type_them():
    request = parse_request(
        threads=["1, 2", "4", "2"],
        wait="PASSIVE,active",
        affinity=["0-3, 8", "ALL"],
        env=["OMP_NUM_THREADS=4,2"],
        unset=["OMP_PLACES"],
        jobs="2",
        goal="CPU",
        budget="30s",
    )
    env = {"OMP_NUM_THREADS": "4,2", "OMP_PLACES": None}
    assert request == TuneRequest((1, 2, 4), ("passive", "active"), ("0-3,8", "all"), {}, env, 2, "cpu", 30.0)


def test_keywords_take_python_values():
    request = parse_request(threads=range(1, 3), affinity=[{1, 0}], params={"n": [0, 4], "mode": "a"}, env={"A": 1})
    assert request == TuneRequest((1, 2), (), ("0-1",), {"n": (0, 4), "mode": ("a",)}, {"A": "1"})
    assert not parse_request(jobs=2, env={"A": None}).names_an_axis


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("n=0,1, 5", (0, 1, 5)),
        ("n=True,1,1.0,None", (True, 1, 1.0, None)),
        ("n=fork,'a,b',it's", ("fork", "a,b", "it's")),
        ("n=(3,3),[1, 2],{'a':1,'b':2}", ((3, 3), [1, 2], {"a": 1, "b": 2})),
        ("n=a=b,1e-3", ("a=b", 0.001)),
    ],
)
def test_parameters_are_literals_or_else_strings(text, values):
    found = parse_request(params=[text]).params["n"]
    assert [(type(value), value) for value in found] == [(type(value), value) for value in values]


def test_a_commands_parameters_stay_as_typed():
    assert parse_request(params=["n=1e3,0.10"], literal_params=False).params == {"n": ("1e3", "0.10")}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"threads": "0"}, "threads"),
        ({"threads": ""}, "threads"),
        ({"threads": True}, "threads"),
        ({"wait": "busy"}, "busy"),
        ({"affinity": "left"}, "left"),
        ({"params": ["n"]}, "NAME=V1,V2"),
        ({"params": ["n="]}, "no values"),
        ({"params": ["a.b=1"]}, "a.b"),
        ({"env": ["A=1"], "unset": ["A"]}, "both"),
        ({"jobs": 0}, "jobs"),
        ({"goal": "fast"}, "fast"),
        ({"budget": "nan"}, "budget"),
        ({"params": {"a": range(200), "b": range(200)}}, "40000 combinations"),
    ],
)
def test_a_bad_value_is_named(arguments, cause):
    with pytest.raises(BadValueError, match=cause):
        parse_request(**arguments)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.one_of(st.integers(), st.text(), st.tuples(st.integers(), st.text())), min_size=1, unique=True))
def test_any_literals_come_back(values):
    assert parse_request(params=["n=" + ",".join(map(repr, values))]).params == {"n": tuple(values)}


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("n=,()[]{}'\"\\ 1a\0"))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(BadValueError):
        assert parse_request(params=["n=" + text]).params["n"]
