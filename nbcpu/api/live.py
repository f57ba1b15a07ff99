"""Turns the snapshots of a running recording into frames of the live view. Runs in the sampler."""

from __future__ import annotations

from dataclasses import replace

from nbcpu.diagnosis.diagnose import diagnose
from nbcpu.diagnosis.resolve import all_rules
from nbcpu.model.profile import Profile
from nbcpu.views.live import Frame, Frames, frame_html


class Drawer:
    """For one recording. Create it before that starts, since it imports the rules."""

    def __init__(self) -> None:
        self._frames = Frames()
        all_rules()

    def frame(self, profile: Profile, detailed: bool) -> Frame:
        return self._frames.add(diagnose(profile) if detailed else profile, detailed=detailed)

    def html(self, profile: Profile, detailed: bool, thread_names: dict[str, str]) -> str:
        """For the kernel's profile. Until the cell has ended, that has the system's names and not Python's."""
        threads = [
            replace(each, name=thread_names[str(each.tid)]) if str(each.tid) in thread_names else each
            for each in profile.threads
        ]
        processes = [replace(each, name="kernel") if each.parent is None else each for each in profile.processes[:1]]
        named = replace(profile, threads=tuple(threads), processes=(*processes, *profile.processes[1:]))
        return frame_html(self.frame(named, detailed))
