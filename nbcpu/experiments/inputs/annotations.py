"""Copy annotations, which Python 3.14 evaluates only when they are asked for. Runs in the kernel.

One that names something undefined, as under `TYPE_CHECKING`, is legal until then. Such an object's annotations travel
as strings, as they would under `from __future__ import annotations`.
"""

from __future__ import annotations

import importlib
import sys
import typing
from types import FunctionType
from typing import Any

from nbcpu.experiments.inputs.deferred import Reduced

ARE_LAZY = sys.version_info >= (3, 14)


def annotations_of(owner: Any) -> dict[str, Any]:
    try:
        return dict(owner.__annotations__)
    except Exception:
        annotationlib = importlib.import_module("annotationlib")
        return dict(annotationlib.get_annotations(owner, format=annotationlib.Format.STRING))


def with_plain_annotations(function: FunctionType) -> FunctionType:
    """A twin for cloudpickle, which would evaluate them."""
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, function.__closure__)
    for name in ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    twin.__annotations__ = annotations_of(function)
    return twin


def reduce_typing(value: Any) -> Reduced | None:
    """For the objects whose own pickles hold the notebook's globals, or only their name in it."""
    if ARE_LAZY and type(value) is typing.ForwardRef:
        return typing.ForwardRef, (value.__forward_arg__,)
    if type(value) is getattr(typing, "TypeAliasType", None) and value.__module__ == "__main__":
        return _alias, (value.__name__, value.__value__, value.__type_params__)
    return None


def _alias(name: str, value: Any, parameters: tuple[Any, ...]) -> Any:
    return vars(typing)["TypeAliasType"](name, value, type_params=parameters)
