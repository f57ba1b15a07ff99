import enum
import json
from dataclasses import dataclass, field
from typing import Literal

import pytest

from nbcpu.model.codec import from_plain, to_plain


class Colour(str, enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Start:
    colours: dict[Colour, Colour | str | None]
    kind: Literal["start"] = "start"


@dataclass(frozen=True)
class Stop:
    kind: Literal["stop"] = "stop"


def test_an_enum_is_stored_as_its_plain_value():
    plain = to_plain(Start({Colour.RED: Colour.RED}))
    assert repr(plain) == "{'colours': {'red': 'red'}, 'kind': 'start'}"
    assert from_plain(Start, plain).colours[Colour.RED] is Colour.RED


@pytest.mark.parametrize("message", [Stop(), Start({Colour.RED: "mauve"}), Start({Colour.RED: None})])
def test_a_union_is_read_as_the_member_that_fits(message):
    assert from_plain(Stop | Start, json.loads(json.dumps(to_plain(message)))) == message


@pytest.mark.parametrize("plain", ["mauve", [], {}, None, 1])
def test_a_value_outside_an_enum_is_refused(plain):
    with pytest.raises(ValueError, match="expected one of red"):
        from_plain(Colour, plain)


def test_an_internal_field_is_stored_only_when_set_and_is_never_public():
    @dataclass
    class Row:
        name: str
        hint: dict[str, int] = field(default_factory=dict, metadata={"internal": True})

    assert to_plain([Row("a"), Row("b", {"n": 1})]) == [{"name": "a"}, {"name": "b", "hint": {"n": 1}}]
    assert to_plain([Row("b", {"n": 1})], public=True) == [{"name": "b"}]
