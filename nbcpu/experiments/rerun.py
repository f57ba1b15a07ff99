"""Profile one run of a cell in a new process."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from nbcpu.diagnosis.diagnose import diagnose
from nbcpu.experiments import notices
from nbcpu.experiments.errors import CancelledError, RerunError
from nbcpu.experiments.lab import Lab, Manner, OnOutput
from nbcpu.experiments.messages import Report
from nbcpu.experiments.progress import Progress
from nbcpu.model.profile import Profile
from nbcpu.model.settings import Settings


def rerun(
    lab: Lab,
    settings: Settings,
    interval_s: float,
    first: Profile | None,
    on_progress: Callable[[Progress], None] | None,
    on_output: OnOutput | None,
) -> Profile:
    """`first` is the profile of the run in the kernel, if this run repeats it."""
    tell = on_progress or (lambda _: None)
    tell(Progress("Copying the cell's inputs", 0.0))
    lab.check_room(jobs=1)
    manner = Manner(sized=not lab.is_ready_for(settings, Manner(narrow=True)), narrow=True)
    remarks = notices.left_out(lab.inputs)
    tell(Progress("Starting a new process", 0.1))
    with lab.trial(settings, manner, on_output or (lambda *_: None)) as running:
        running.load(limit_s=None)
        tell(Progress("Running the cell", 0.4, first.summary.wall_s if first else None))
        try:
            (report,) = running.run(limit_s=None, interval_s=interval_s)
        except (KeyboardInterrupt, CancelledError):
            cancelled = CancelledError("The re-run was stopped.")
            cancelled.profile = (partial := running.interrupt()) and _finish(partial, remarks)
            raise cancelled from None
    remarks += notices.not_in_force(settings, lab.jobs(settings, manner)[0], report)
    remarks += notices.files_kept(running.created)
    if first and not report.error:
        remarks += notices.far_from_first(first, report.end_s - report.start_s)
    profile = _finish(report, remarks)
    try:
        lab.raise_for([report])
    except RerunError as error:
        error.profile = profile
        raise
    return profile


def _finish(report: Report, remarks: list[str]) -> Profile:
    assert report.profile
    return diagnose(dataclasses.replace(report.profile, notices=(*remarks, *report.profile.notices)))
