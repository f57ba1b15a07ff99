"""Profiles of threads that do the same all the time, for exact tests of the rules."""

import dataclasses

from nbcpu.diagnosis.diagnose import diagnose
from tests import built, streams


def simulate(*arguments, size=None, **options):
    """`size` is the value of OMP_NUM_THREADS that sized the pools."""
    variable = {"OMP_NUM_THREADS": str(size)} if size else {}
    return built.sized_by(streams.simulate(*arguments, **options), **variable)


def with_rows(record, table, **changes):
    """The record, with these fields changed in every row of one table."""
    rows = tuple(dataclasses.replace(row, **changes) for row in getattr(record, table))
    return dataclasses.replace(record, **{table: rows})


def found(record):
    diagnosed = diagnose(record)
    assert diagnosed.notices == record.notices  # or a rule that fails would pass for one that finds nothing
    return [(f.code + (f"/{f.cause}" if f.cause else ""), f.severity) for f in diagnosed.findings]
