"""What all public results share."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any, ClassVar

from nbcpu.model.codec import to_plain
from nbcpu.model.errors import BadValueError, NbcpuError

_DRAWN_ONLY = ("timeline", "parts", "baseline_profile", "best_profile")


class Result:
    """A view of one record. Each key of `to_dict()` is also an attribute."""

    _tables: ClassVar[Collection[str]] = ("threads", "cores", "lines", "pools", "findings", "trials")

    def __init__(self, record: Any) -> None:
        self._record = record

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._keys():
            return getattr(self._record, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._keys()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._record == other._record

    def _keys(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self._record) if field.name not in _DRAWN_ONLY]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. Times are seconds; unknown is None."""
        return dict(to_plain(self._record, without=_DRAWN_ONLY))

    def to_frame(self, table: str) -> Any:
        """A pandas frame of `threads`, `cores`, `lines`, `pools`, `findings` or `trials`."""
        tables = [name for name in self._tables if name in self._keys()]
        if table not in tables:
            raise BadValueError(f"a {type(self).__name__} has the tables {', '.join(tables)}, but not {table!r}")
        try:
            import pandas
        except ImportError:
            raise NbcpuError("frames need pandas: pip install pandas") from None
        rows = to_plain(getattr(self._record, table))
        return pandas.json_normalize(rows) if table == "trials" else pandas.DataFrame(rows)

    def __repr__(self) -> str:
        from nbcpu.views import text

        forms: dict[str, Any] = {
            "Profile": text.profile_text,
            "ThreadReport": text.threads_text,
            "Tuning": text.tuning_text,
        }
        return str(forms[type(self._record).__name__](self._record))

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        from nbcpu.views.bundle import static_bundle

        return static_bundle(self._record)
