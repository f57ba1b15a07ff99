"""`%cpuprofile`, `%%cpuprofile` and `%%threads`."""

from __future__ import annotations

import functools
from pathlib import Path

from nbcpu.api.files import check_writable
from nbcpu.api.profiling import Profile
from nbcpu.api.threads import resolve_affinity
from nbcpu.model.errors import BadValueError
from nbcpu.model.settings import Settings, parse_interval
from nbcpu.notebook.call import Call
from nbcpu.notebook.cell import UserCell
from nbcpu.notebook.recorded import run_recorded
from nbcpu.notebook.showing import show_profile

_DEFAULT_INTERVAL_S = 0.01


async def perform(call: Call) -> None:
    settings = call.flags.settings
    interval_s = call.flags.one("--interval", parse_interval) or _DEFAULT_INTERVAL_S
    path = call.flags.one("--save", check_writable)  # now, since the cell may change directory
    if settings.affinity:
        resolve_affinity(settings.affinity)
    cell = call.compile()
    if cell is None:
        return
    deliver = functools.partial(_deliver, call, cell, settings, path)
    if "--fresh" in call.flags or settings.needs_new_process:
        from nbcpu.notebook.fresh import run_fresh

        run_fresh(call, cell, settings, interval_s, deliver)
        return
    if cell.awaits and not call.can_await:
        raise BadValueError(f"this code awaits, which works only where {call.magic} is not inside another magic")
    recorded = await run_recorded(cell, settings, interval_s)
    if recorded.forked:
        call.end(recorded.ending)
        return
    call.keep(recorded.profile)
    call.end(recorded.ending)
    for failure in recorded.failures:
        call.warn(failure)
    if recorded.profile:
        deliver(recorded.profile)
    if recorded.interrupted:
        raise KeyboardInterrupt


def _deliver(call: Call, cell: UserCell, settings: Settings, path: Path | None, profile: Profile) -> None:
    def save_and_show() -> None:
        if path:
            with call.surviving("the profile was not saved"):
                profile.save(path)
                call.tell(f"saved the profile to {path}")
        if not call.quiet:
            with call.surviving("the profile could not be drawn"):
                show_profile(call, cell, settings, profile._record)

    call.once_nothing_is_measured(save_and_show)
