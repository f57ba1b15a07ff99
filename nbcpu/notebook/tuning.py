"""`%%cputune`."""

from __future__ import annotations

import contextlib

from nbcpu.api.rerun import CancelledError, CellCopy, Progress
from nbcpu.api.threads import resolve_affinity
from nbcpu.api.tuning import TuneRequest, parse_request
from nbcpu.notebook.call import Call
from nbcpu.notebook.flags import Flags
from nbcpu.notebook.progress import progress_line, rewrite_line
from nbcpu.notebook.showing import print_text, publish_live, publish_still, view_mode
from nbcpu.views.bundle import static_bundle
from nbcpu.views.text import tuning_text


async def perform(call: Call) -> None:
    request = _read_request(call.flags)
    cell = call.compile()
    if cell is None:
        return
    mode = None if call.quiet else view_mode(call)
    panel = None
    if mode in ("shared", "inline"):
        with call.surviving("the progress cannot be shown"):
            from nbcpu.notebook.widgets.tuning_panel import TuningPanel

            panel = TuningPanel(call.shell, inline=mode == "inline")
            publish_live(panel)

    def follow(progress: Progress) -> None:
        with call.surviving("the progress could not be drawn"):
            if panel:
                panel.follow(progress)
            elif mode == "terminal":
                rewrite_line(progress_line(progress))

    copy = CellCopy(cell.source, cell.python, cell.namespace, allow_writes="--allow-writes" in call.flags)
    try:
        with contextlib.closing(copy):
            tuning = copy.tune(request, on_progress=follow)
            call.keep(tuning)
    except BaseException as error:
        if panel:
            panel.close()
        if isinstance(error, CancelledError):
            raise KeyboardInterrupt from None
        raise
    finally:
        if mode == "terminal":
            rewrite_line("")
    with call.surviving("the result could not be drawn"):
        if panel:
            panel.finish(tuning._record)
        if mode == "terminal":
            print_text(tuning_text, tuning._record)
        elif mode:
            publish_still(static_bundle(tuning._record), panel)
    if tuning._record.outcome == "interrupted":
        call.end_interrupted()


def _read_request(flags: Flags) -> TuneRequest:
    request = parse_request(
        threads=flags.all("--threads"),
        wait=flags.all("--wait"),
        affinity=flags.all("--affinity"),
        params=flags.all("--param"),
        env=flags.environment,
        jobs=flags.one("--jobs", str),
        goal=flags.one("--goal", str),
        budget=flags.one("--budget", str),
    )
    for affinity in request.affinity:
        resolve_affinity(affinity)
    return request
