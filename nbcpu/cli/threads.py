"""`nbcpu threads`: the CPUs, limits and thread variables of a new program. Runs in the `nbcpu` command."""

from __future__ import annotations

import sys

from nbcpu.api.threads import threads
from nbcpu.cli import console
from nbcpu.model.flags import Flags


def run(flags: Flags, _: list[str]) -> int:
    with console.showing_progress("running a large matrix product" if "--check" in flags else ""):
        result = threads(check="--check" in flags)
    if "--json" in flags:
        console.print_json(result.to_dict())
    else:
        console.report(result._record, sys.stdout)
    return 0
