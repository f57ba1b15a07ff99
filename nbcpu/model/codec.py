"""Records to plain JSON values and back, checking every type on the way in."""

from __future__ import annotations

import base64
import dataclasses
import functools
import math
import sys
import types
import typing
from array import array
from collections.abc import Callable, Collection
from typing import Any, TypeVar

T = TypeVar("T")


def to_plain(value: Any, without: Collection[str] = ()) -> Any:
    """JSON values for a record, leaving out the fields named in `without` at every depth."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, tuple | list):
        return [to_plain(item, without) for item in value]
    if isinstance(value, dict):
        return {str(key): to_plain(item, without) for key, item in value.items()}
    if isinstance(value, array):
        return base64.b64encode(_little_endian(value)).decode()
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value) if field.name not in without)
        return {name: to_plain(getattr(value, name), without) for name in names}
    return repr(value)  # a --param value may be any Python object


def from_plain(kind: type[T], plain: Any) -> T:
    """The record for JSON values. Raises ValueError where they do not fit; unknown keys are passed over."""
    return typing.cast(T, _reader(typing.cast(Any, kind))(plain))


def _little_endian(values: array[float]) -> array[float]:
    if sys.byteorder == "big":
        values = values[:]
        values.byteswap()
    return values


def _expect(kind: type[T], plain: Any) -> T:
    if type(plain) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {type(plain).__name__}")
    return plain


def _read_number(plain: Any) -> float:
    if type(plain) not in (int, float) or not abs(plain) < 1e18:
        raise ValueError("expected a finite number")
    return typing.cast(float, plain)


def _read_floats(plain: Any) -> array[float]:
    values = _little_endian(array("f", base64.b64decode(_expect(str, plain), validate=True)))
    if not math.isfinite(sum(values)):
        raise ValueError("expected finite numbers")
    return values


def _read_record(kind: Any, plain: Any) -> Any:
    readers = _field_readers(kind)
    values = {name: readers[name](item) for name, item in _expect(dict, plain).items() if name in readers}
    try:
        return kind(**values)
    except TypeError:
        raise ValueError(f"a {kind.__name__} lacks some of its fields") from None


@functools.cache
def _field_readers(kind: Any) -> dict[str, Callable[[Any], Any]]:
    return {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        read = _reader(arguments[0])
        return lambda plain: None if plain is None else read(plain)
    if origin is tuple:
        read = _reader(arguments[0])
        return lambda plain: tuple(map(read, _expect(list, plain)))
    if origin is dict:
        read = _reader(arguments[1])
        return lambda plain: {key: read(item) for key, item in _expect(dict, plain).items()}
    if dataclasses.is_dataclass(kind):
        return functools.partial(_read_record, kind)
    special: dict[Any, Callable[[Any], Any]] = {Any: lambda plain: plain, float: _read_number, array: _read_floats}
    return special.get(kind) or functools.partial(_expect, kind)
