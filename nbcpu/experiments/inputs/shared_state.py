"""Objects whose attributes are a dictionary of their class, which all instances share, as accelerate's states do.

A plain pickle gives the copy a private dictionary and leaves the class's empty, so the library finds itself
uninitialised. Runs in the kernel to reduce them, and in a trial to load them.
"""

from __future__ import annotations

from typing import Any

from nbcpu.experiments.inputs.deferred import Reduced


class SharedStates:
    def __init__(self) -> None:
        self._dictionaries: dict[type, dict[int, str]] = {}  # of each class, their names by their ids

    def reduce(self, value: Any) -> Reduced | None:
        kind = type(value)
        if kind not in self._dictionaries:
            members = (item for base in kind.__mro__ for item in vars(base).items()) if kind.__dictoffset__ else ()
            self._dictionaries[kind] = {id(member): name for name, member in members if type(member) is dict}
        names = self._dictionaries[kind]
        name = names and names.get(id(object.__getattribute__(value, "__dict__")))
        return (_sharing, (kind, name), dict(getattr(kind, name)), None, None, _fill) if name else None


def _sharing(kind: type, name: str) -> Any:
    value: Any = object.__new__(kind)
    object.__setattr__(value, "__dict__", getattr(kind, name))
    return value


def _fill(value: Any, state: dict[str, Any]) -> None:
    vars(value).clear()  # of what the trial's last run left
    vars(value).update(state)
