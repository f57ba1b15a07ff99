import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbcpu.model import settings
from nbcpu.model.cpus import format_cpus, parse_cpus
from nbcpu.model.errors import BadValueError


@given(st.sets(st.integers(0, 1023)))
def test_cpu_lists_survive_a_round_trip(cpus):
    assert parse_cpus(format_cpus(cpus)) == tuple(sorted(cpus))


@given(st.text("0123456789,-: x\n²"))
def test_any_text_is_a_sorted_list_or_a_clear_error(text):
    try:
        cpus = parse_cpus(text)
    except BadValueError as error:
        assert repr(text) in str(error)
    else:
        assert list(cpus) == sorted(set(cpus))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("0-3, 8", "0-3,8"),
        ("3 1 2", "1-3"),
        ("0 - 2", "0-2"),
        ("0-6:2", "0,2,4,6"),
        (" ALL ", "all"),
        ("Node: 01", "node:1"),
        ({2, 0}, "0,2"),
    ],
)
def test_affinity_is_read_as_people_type_it(typed, meant):
    assert settings.parse_affinity(typed) == meant


@pytest.mark.parametrize(
    ("parse", "value"),
    [
        *[(settings.parse_affinity, value) for value in ("", "3-1", "-1", "0-99999999", "node:", "0xff")],
        *[(settings.parse_interval, value) for value in ("0", "nan", "inf", "fast", "0.01")],
        (settings.parse_wait, "sleepy"),
        (settings.parse_assignment, "NAME"),
        (settings.parse_assignment, "A B=1"),
        (settings.parse_threads, "2.5"),
    ],
)
def test_bad_values_are_named(parse, value):
    with pytest.raises(BadValueError, match=re.escape(repr(value.partition("=")[0]))):
        parse(value)
