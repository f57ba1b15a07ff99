"""Turns the flags of `%%cputune` or `nbcpu tune` into a request for a search. Runs in the kernel or the command."""

from __future__ import annotations

from nbcpu.api.threads import resolve_affinity
from nbcpu.experiments.request import TuneRequest, parse_request
from nbcpu.model.flags import Flags


def request_from(flags: Flags, *, literal_params: bool) -> TuneRequest:
    """Raises BadValueError also for CPUs that this machine lacks."""
    request = parse_request(
        threads=flags.all("--threads"),
        wait=flags.all("--wait"),
        affinity=flags.all("--affinity"),
        params=flags.all("--param"),
        env=flags.environment,
        jobs=flags.get("--jobs"),
        goal=flags.get("--goal"),
        budget=flags.get("--budget"),
        literal_params=literal_params,
    )
    for affinity in request.affinity:
        resolve_affinity(affinity)
    return request
